"""`unpadded` around a model of sentence-transformers, against the same model on its padded batches."""

import pytest

from jagged.huggingface import unpadded
from tests.huggingface.models import WIDTH, assert_close, taking
from tests.huggingface.trainers import SETTINGS, run, steady, texts, tokenizer

st, datasets = map(pytest.importorskip, ("sentence_transformers", "datasets"))
losses, modules = st.sentence_transformer.losses, st.sentence_transformer.modules

TEXTS = texts([3, 9, 1, 7, 4, 4, 11, 5])


def saved(name, folder, **settings):
    steady(name, **settings).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def encoder(folder, name="BertModel", pooling="mean", **options):
    stages = [modules.Transformer(saved(name, folder)), modules.Pooling(WIDTH, pooling, **options)]
    return st.SentenceTransformer(modules=[*stages, modules.Normalize()])


@pytest.mark.parametrize("pooling", ["mean", "cls", "max", "lasttoken", "weightedmean", "mean_sqrt_len_tokens"])
@pytest.mark.parametrize(("name", "route"), [("BertModel", "packed"), ("AlbertModel", "direct")])
def test_encode(name, route, pooling, tmp_path):
    model = encoder(tmp_path, name, pooling)
    with taking(route):
        found = unpadded(model).encode(TEXTS, batch_size=5)
    assert_close(found, model.encode(TEXTS, batch_size=5))


@pytest.mark.parametrize("options", [{"output_value": "token_embeddings"}, {"prompt": "w5 w6 "}], ids=str)
def test_options_of_encode(options, tmp_path):
    model = encoder(tmp_path, include_prompt=False)
    with taking("packed"):
        assert_close(unpadded(model).encode(TEXTS, **options), model.encode(TEXTS, **options))


def test_a_cross_encoder(tmp_path):
    model = st.CrossEncoder(saved("BertForSequenceClassification", tmp_path, num_labels=1))
    pairs = list(zip(texts([3, 1, 2]), texts([4, 9, 1], 1), strict=True))
    with taking("packed"):
        assert_close(unpadded(model).predict(pairs), model.predict(pairs))


@pytest.mark.parametrize(
    "loss",
    [
        losses.MultipleNegativesRankingLoss,
        lambda model: losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=3),
        lambda model: losses.MatryoshkaLoss(model, losses.MultipleNegativesRankingLoss(model), [WIDTH, 8]),
    ],
    ids=["ranking", "cached", "Matryoshka"],
)
def test_training(loss, tmp_path):
    data, results = datasets.Dataset.from_dict({"anchor": TEXTS, "positive": texts([2, 6, 8, 1] * 2, 1)}), []
    arguments = st.SentenceTransformerTrainingArguments(tmp_path, **SETTINGS | {"per_device_train_batch_size": 4})
    for wrap in (lambda model: model, unpadded):
        model = wrap(encoder(tmp_path / "start"))
        with taking("packed" if wrap is unpadded else "direct"):
            results.append(run(st.SentenceTransformerTrainer(model, arguments, data, data, loss(model))))
    assert_close(*results)
    model.save_pretrained(str(tmp_path / "end"))
    assert_close(st.SentenceTransformer(str(tmp_path / "end")).encode(TEXTS), model.encode(TEXTS))
