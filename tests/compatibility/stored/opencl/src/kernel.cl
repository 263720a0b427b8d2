/* Made for (X: float32 (n, 4), Y: float32 (n, 4), step: float32), a grid of ((n * 4 + 1023) // 1024,) by (128, 1, 1) threads and 0 bytes of scratch */
__kernel __attribute__((reqd_work_group_size(128, 1, 1))) void shift(
        __global const float* restrict X,
        __global float* Y,
        long n,
        float step_1) {
    const int bx = get_group_id(0);
    const int tx = get_local_id(0);
    /* Y[i, j] = X[i, j] + step */
    if ((long)bx * 1024 <= n * 4 - 1024 && (long)bx * 256 <= n - 256) {
        #pragma unroll
        for (int step_2 = 0; step_2 < 8; step_2++) {
            Y[(long)bx * 1024 + (long)(step_2 * 128 + (tx >> 2) * 4 + (tx & 3))] = X[(long)bx * 1024 + (long)(step_2 * 128 + (tx >> 2) * 4 + (tx & 3))] + step_1;
        }
    } else {
        #pragma unroll
        for (int step_2 = 0; step_2 < 8; step_2++) {
            if ((long)bx * 1024 + (long)(step_2 * 128 + tx) < n * 4) {
                if ((long)bx * 256 + (long)(step_2 * 32 + (tx >> 2)) < n) {
                    Y[(long)bx * 1024 + (long)(step_2 * 128 + (tx >> 2) * 4 + (tx & 3))] = X[(long)bx * 1024 + (long)(step_2 * 128 + (tx >> 2) * 4 + (tx & 3))] + step_1;
                }
            }
        }
    }
}
