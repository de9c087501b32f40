def packbits_fwd() -> None:
    raise NotImplementedError
