def rope_fwd() -> None:
    raise NotImplementedError
