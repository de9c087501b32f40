def rmsnorm_fwd() -> None:
    raise NotImplementedError


def rmsnorm_bwd() -> None:
    raise NotImplementedError
