def gated_fwd() -> None:
    raise NotImplementedError


def gated_bwd() -> None:
    raise NotImplementedError
