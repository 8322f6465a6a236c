import programs


def test_random_programs_give_what_they_give_as_written():
    shares = [programs.check(seed) for seed in range(400)]
    assert sum(share > 0 for share in shares) > 120
