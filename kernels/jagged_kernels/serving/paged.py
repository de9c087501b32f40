def append_fwd() -> None:
    raise NotImplementedError
