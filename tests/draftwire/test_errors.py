from draftwire.errors import DraftwireError, UnavailableError, error_for_status


def test_a_status_never_becomes_a_subclass_that_only_inherits_it():
    class UnrelatedError(DraftwireError):
        pass

    assert type(error_for_status(UnrelatedError.status, "cause")) is DraftwireError
    assert type(error_for_status("UNAVAILABLE", "cause")) is UnavailableError
