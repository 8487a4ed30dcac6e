"""The settings of MKL, oneDNN, OpenMP and the allocator, which they read as a process starts."""

# By default glibc hands freed activations back to the kernel, and faults them in again a small page at a time.
_REUSING_ALLOCATOR = {
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**33),
    "MALLOC_ARENA_MAX": "1",  # the arenas of other threads ignore the trim threshold
    # The caches of small blocks would pin slivers between the tensors, which wastes a quarter of a learner's memory.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0",
}


def cpu_variables(deterministic: bool, trains: bool, contended: bool) -> dict[str, str]:
    # oneDNN compiles a kernel of half a megabyte for each row count. It and torch would each keep the last 1,024.
    kept = "48" if trains else "256"  # an engine meets the same row counts again; a learner seldom does
    return _REUSING_ALLOCATOR | {
        "MKL_CBWR": "AUTO,STRICT" if deterministic else "AUTO",
        "ONEDNN_PRIMITIVE_CACHE_CAPACITY": kept,
        "LRU_CACHE_CAPACITY": kept,
        "GOMP_SPINCOUNT": "1000" if contended else "30000",  # spinning threads would starve the other side
    }
