"""2-D convolution as an implicit matmul: `T.im2col` gathers patches of the image straight into a tile.

Images are (batch, height, width, channels), and filters (size, size, channels, filters).

Try: tilery run examples/convolution.py height=56 width=56 --check --bench
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import tilery
import tilery.language as T


@tilery.jit(out_idx=[-1])
def convolution(
    batch=2,
    height=32,
    width=32,
    channels=64,
    filters=128,
    size=3,
    stride=1,
    dilation=1,
    padding=1,
    block_M=64,
    block_N=128,
    block_K=32,
    dtype="float32",
):
    span = dilation * (size - 1) + 1
    out_height = (height + 2 * padding - span) // stride + 1
    out_width = (width + 2 * padding - span) // stride + 1
    pixels = batch * out_height * out_width
    patch = size * size * channels

    @T.prim_func
    def convolution_kernel(
        image: T.Tensor((batch, height, width, channels), dtype),
        weights: T.Tensor((size, size, channels, filters), dtype),
        out: T.Tensor((batch, out_height, out_width, filters), dtype),
    ):
        with T.Kernel(T.ceildiv(filters, block_N), T.ceildiv(pixels, block_M), threads=128) as (bx, by):
            patches = T.alloc_shared((block_M, block_K), dtype)
            weight_tile = T.alloc_shared((block_K, block_N), dtype)
            acc = T.alloc_fragment((block_M, block_N), T.float32)
            weight_matrix = T.reshape(weights, (patch, filters))
            out_matrix = T.reshape(out, (pixels, filters))

            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(patch, block_K), num_stages=3):
                T.im2col(image, patches, by, k, size, stride, dilation, padding)
                T.copy(weight_matrix[k * block_K, bx * block_N], weight_tile)
                T.gemm(patches, weight_tile, acc)
            T.copy(acc, out_matrix[by * block_M, bx * block_N])

    return convolution_kernel


def reference(image, weights, stride=1, dilation=1, padding=1):
    span = dilation * (weights.shape[0] - 1) + 1
    padded = np.pad(image.astype(np.float64), [(0, 0), (padding, padding), (padding, padding), (0, 0)])
    windows = sliding_window_view(padded, (span, span), axis=(1, 2))
    patches = windows[:, ::stride, ::stride, :, ::dilation, ::dilation]
    return np.einsum("nhwcij,ijcf->nhwf", patches, weights.astype(np.float64), optimize=True)


def main():
    rng = np.random.default_rng(0)
    image = rng.standard_normal((2, 15, 17, 24), np.float32)
    weights = rng.standard_normal((3, 3, 24, 40), np.float32)
    kernel = convolution(batch=2, height=15, width=17, channels=24, filters=40, stride=2)
    np.testing.assert_allclose(kernel(image, weights), reference(image, weights, stride=2), atol=1e-4)
    print("convolution matches NumPy")


if __name__ == "__main__":
    main()
