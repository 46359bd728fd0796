from draftwire.prediction import Follower, Prediction

LINE = list(range(10))
FILE = [token for number in range(20) for token in (*LINE, 100 + number)]  # lines that differ only in their last token


def following(output):
    follower = Follower(Prediction(FILE))
    follower.extend(output)
    return follower


def test_the_place_is_kept_through_repeated_lines_and_found_again_after_an_edit():
    assert following(FILE[:65]).after(()).position == 65
    edited = [*FILE[:65], 900, 901, *LINE]
    assert FILE[following(edited).after(()).position] == 106
    assert following([900]).after(()) is None and following(FILE).after(()) is None


def test_each_token_of_the_prediction_is_accepted_or_rejected_once():
    assert (following(FILE * 2).accepted, following(FILE * 2).rejected) == (len(FILE), 0)
    assert following([900, 901, *FILE[:50], 902, *FILE[51:]]).rejected == 1
