// y = (x · weightsᵀ) * scales, for a few rows of bf16 and a matrix of int8. It reads each weight
// once, and widens it in a register. NVRTC compiles it at run time, so it includes no header.
//
// A block computes OUTPUTS outputs for up to ROWS rows, and its warps divide the inputs among them.
// A sum does not depend on the order of its terms' places, so each thread feeds the tensor cores
// from 16 consecutive inputs, and no value moves between threads until the end.

constexpr int WARPS = 8;
constexpr int OUTPUTS = 16;
constexpr int TILE_ROWS = 8;
constexpr int TILES = ROWS / TILE_ROWS;
constexpr int THREAD_INPUTS = 16;
constexpr int WARP_INPUTS = 4 * THREAD_INPUTS;

// Four int8 to two pairs of bf16, exactly. A byte put into the lowest bits of 2²³ is a float, which
// spares the slow conversion instruction.
__device__ uint2 widen(unsigned packed) {
    const unsigned offset = packed ^ 0x80808080;
    unsigned bits[4];
    for (int byte = 0; byte < 4; byte++) {
        const float shifted = __uint_as_float(__byte_perm(offset, 0x4B000000, 0x7440 + byte));
        bits[byte] = __float_as_uint(shifted - (8388608.0f + 128.0f));
    }
    return {__byte_perm(bits[0], bits[1], 0x7632), __byte_perm(bits[2], bits[3], 0x7632)};
}

__device__ void multiply_add(float (&sums)[4], uint2 upper, uint2 lower, unsigned x0, unsigned x1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(x0), "r"(x1));
}

// Sixteen bytes, or zeros from beyond the edge of a matrix.
__device__ uint4 load(const void *address, bool is_inside) {
    return is_inside ? __ldg(static_cast<const uint4 *>(address)) : uint4{};
}

// `inputs` is a multiple of THREAD_INPUTS.
extern "C" __global__ void __launch_bounds__(32 * WARPS)
int8_linear(const unsigned short *x, const char *weights, const float *scales, unsigned short *y,
            int rows, int inputs, int outputs) {
    const int warp = threadIdx.x / 32, group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
    const int first_row = blockIdx.x * ROWS, first_output = blockIdx.y * OUTPUTS;
    const int output = first_output + group;
    float sums[TILES][4] = {};

#pragma unroll 4
    for (int start = warp * WARP_INPUTS; start < inputs; start += WARPS * WARP_INPUTS) {
        const int input = start + member * THREAD_INPUTS;
        const bool has_input = input < inputs;
        const char *own = weights + size_t(output) * inputs + input;
        const uint4 upper = load(own, has_input && output < outputs);
        const uint4 lower = load(own + size_t(8) * inputs, has_input && output + 8 < outputs);
        for (int tile = 0; tile < TILES; tile++) {
            const int row = first_row + tile * TILE_ROWS + group;
            const unsigned short *values = x + size_t(row) * inputs + input;
            const uint4 front = load(values, has_input && row < rows);
            const uint4 back = load(values + 8, has_input && row < rows);
            multiply_add(sums[tile], widen(upper.x), widen(lower.x), front.x, front.y);
            multiply_add(sums[tile], widen(upper.y), widen(lower.y), front.z, front.w);
            multiply_add(sums[tile], widen(upper.z), widen(lower.z), back.x, back.y);
            multiply_add(sums[tile], widen(upper.w), widen(lower.w), back.z, back.w);
        }
    }

    __shared__ float partial[WARPS][ROWS][OUTPUTS];
    for (int tile = 0; tile < TILES; tile++) {
        for (int k = 0; k < 4; k++) {
            partial[warp][tile * TILE_ROWS + 2 * member + k % 2][group + k / 2 * 8] = sums[tile][k];
        }
    }
    __syncthreads();
    for (int cell = threadIdx.x; cell < ROWS * OUTPUTS; cell += blockDim.x) {
        const int row = first_row + cell / OUTPUTS, column = first_output + cell % OUTPUTS;
        if (row < rows && column < outputs) {
            float sum = 0;
            for (int other = 0; other < WARPS; other++) {
                sum += partial[other][cell / OUTPUTS][cell % OUTPUTS];
            }
            asm("cvt.rn.bf16.f32 %0, %1;"
                : "=h"(y[size_t(row) * outputs + column])
                : "f"(sum * scales[column]));
        }
    }
}
