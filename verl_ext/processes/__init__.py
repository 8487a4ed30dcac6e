"""Runs code in processes that can be killed, together with whatever they start, and that never outlive their owner.

| To run                                                   | Use                          |
|----------------------------------------------------------|------------------------------|
| Any command                                              | `group.ProcessGroup`         |
| A Python object that answers requests                    | `helper.HelperProcess`       |
| Many such objects, forked after users' code has loaded   | `helper.ForkServer`          |
| Calls with a deadline, retried if their process dies     | `pool.ProcessPool`           |
| Scripts that start with large libraries already imported | `preloader.preloaded_python` |

`multiprocessing` and `concurrent.futures` do not fit. Their spawned and forkserver processes import the caller's main
script again, their executor cannot kill one call, and their processes survive a SIGKILL of the parent.
"""
