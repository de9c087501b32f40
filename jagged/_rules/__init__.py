"""One module of rules for each family of operators. Importing a module registers its rules."""

from jagged._rules import autograd, cat, copies, features, indexing, pointwise, reductions, views

__all__ = ["autograd", "cat", "copies", "features", "indexing", "pointwise", "reductions", "views"]
