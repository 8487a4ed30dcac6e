/* Preloaded by `make check-cuda`. Autograd asks these two things of CUDA, even for fake tensors. */

int devices_to_report;

/* c10::cuda::device_count() */
signed char _ZN3c104cuda12device_countEv(void) { return devices_to_report; }

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    *flags = 0;
    *active = 0;
    return 0;
}
