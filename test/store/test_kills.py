from benchmarks import kills


def test_every_change_is_atomic_and_durable_across_sigkill(encoder):
    counts_by_job = kills.run_trials(2 * len(kills.JOBS), seed=0, real_encoder=encoder)  # asserts after each kill
    assert {job: counts.total() for job, counts in counts_by_job.items()} == dict.fromkeys(kills.JOBS, 2)
