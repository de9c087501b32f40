def merge_fwd() -> None:
    raise NotImplementedError


def merge_bwd() -> None:
    raise NotImplementedError
