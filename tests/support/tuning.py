"""What the tuner's dump says of its candidates."""


def assert_all_right(candidates):
    """A library may refuse a problem, or drop a NaN. Nothing may be wrong, nor of ours fail."""
    assert candidates
    for candidate in candidates:
        if candidate["tactic"] in ("cublaslt", "cublaslt_fp8", "cudnn"):
            assert candidate.get("rejected") != "wrong numbers", candidate
        else:
            assert "rejected" not in candidate, candidate
