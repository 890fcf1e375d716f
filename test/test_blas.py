import numpy  # noqa: F401 (loads BLAS)
from threadpoolctl import threadpool_info, threadpool_limits

from insitu_ros.blas import limit_blas_threads


def get_max_thread_count():
    return max(pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas")


def test_overlapping_users_keep_the_limit_until_the_last_one_leaves():
    with threadpool_limits(2, user_api="blas"):
        first = limit_blas_threads()
        second = limit_blas_threads()
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert get_max_thread_count() == 1
        second.__exit__(None, None, None)
        assert get_max_thread_count() == 2
