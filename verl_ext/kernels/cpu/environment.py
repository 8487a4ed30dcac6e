"""Environment variables that tune MKL, oneDNN, OpenMP and glibc's allocator. They are read as a process starts."""

# By default glibc returns freed activations to the system, and the next pass faults them in again page by page.
_REUSING_ALLOCATOR = {
    "MALLOC_MMAP_THRESHOLD_": str(2**25),  # 32 MiB
    "MALLOC_TRIM_THRESHOLD_": str(2**33),  # 8 GiB
    "MALLOC_ARENA_MAX": "1",  # the arenas of other threads ignore the trim threshold
    # glibc's caches of small blocks fragment the heap between tensors, which wastes a quarter of a learner's memory.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0",
}


def cpu_variables(deterministic: bool, trains: bool, contended: bool) -> dict[str, str]:
    """Return `process_variables` for a worker on a CPU."""
    # oneDNN compiles a kernel of half a megabyte for each row count, and by default it and torch each keep 1,024.
    cached_kernels = "48" if trains else "256"  # an engine sees the same row counts often, a learner seldom
    return _REUSING_ALLOCATOR | {
        "MKL_CBWR": "AUTO,STRICT" if deterministic else "AUTO",
        "ONEDNN_PRIMITIVE_CACHE_CAPACITY": cached_kernels,
        "LRU_CACHE_CAPACITY": cached_kernels,
        "GOMP_SPINCOUNT": "1000" if contended else "30000",  # spinning would starve the other workers
    }
