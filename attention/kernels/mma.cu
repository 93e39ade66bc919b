// The attention kernel for cards whose matrix instruction is mma.sync. docs/kernels.md has the method.
//
// A program takes 128 queries and goes through tiles of 64 keys. A "strip" is the 16 queries of one matrix instruction.
// Each warp has two, and a lane holds two rows of each: r = 0 and 1. Scores are in base 2.
// mma_launch.py defines FORM, MULTIPLY_VALUES (that form's instruction), BF16, DIM and LISTED.

#include "mma_ptx.cuh"

enum Form { INT8, FP8, FP16 };  // Of the second product.

struct Arguments {
    const unsigned short* q;
    const char* k;
    const char* v;
    const float* metadata;
    const unsigned short* rotation;  // Its first 16 columns, transposed.
    const float* centres;
    const float* channel_scales;
    unsigned short* out;
    float* lse;
    int* alarm;
    const int* tile_lists;
    const int* tile_counts;
    const int* blocks;
    const int* query_order;
    const float* summary_biases;
    i64 q_batch, q_token, q_head, out_batch, out_token, lse_batch;
    int heads, group, queries, head_dim, key_tiles, list_length, first_summary;
    float log2_scale;
};

constexpr int WARPS = 4, STRIPS = 2, THREADS = 32 * WARPS, ROWS = 16 * STRIPS * WARPS, KEYS = 64;
constexpr int V_ROW_BYTES = KEYS * (FORM == FP16 ? 2 : 1), K_BYTES = KEYS * DIM, V_BYTES = DIM * V_ROW_BYTES;
constexpr int QK_STEPS = DIM / 32, PV_STEPS = V_ROW_BYTES / 32;
// Places in a tile's metadata, as in packing.py.
constexpr int KEY_BIASES = 4, KEY_LEVELS = KEY_BIASES + KEYS, METADATA = KEY_LEVELS + (FORM == INT8 ? KEYS : 0);
// Places in shared memory, after K's tile. The registers have no room for Q.
constexpr int AT_V = K_BYTES, AT_INFO = AT_V + V_BYTES, AT_Q = AT_INFO + 128;

constexpr float LOWEST_MAX = -1e30f, SCALE_FLOOR = 1e-35f;
// An integer added to these bits is added to the float, so scores need no conversion.
constexpr u32 ROUNDER_BITS = 0x4B400000;
constexpr float ROUNDER = 12582912.0f;
// Beyond it the rounding of ROUNDER * scale would use up the probabilities' range. INT8 scores are by then off by 20.
constexpr float STEEPEST_SCALE = 0.125f;
// The logarithm of a tile's largest probability: 255, 448 or 256.
constexpr float HEADROOM = FORM == INT8 ? 7.99435344f : FORM == FP8 ? 8.80735492f : 8.0f;
constexpr float PEAK = FORM == FP8 ? 126.0f : HEADROOM;  // What the highest score becomes. 126 is the byte of 448.
// An integer below 2^23, read as a float, is itself times 2^-149. Weights make up for most of that.
constexpr float WEIGHT_SHIFT = FORM == INT8 ? 100.0f : 0.0f, SUM_SHIFT = FORM == INT8 ? WEIGHT_SHIFT - 149 : 0.0f;
constexpr float DITHER_FROM = 6.0f;  // A score. Below it dithering would only add noise.
// How far a tile may pass the sums' references before they are moved.
constexpr float SCORE_SLACK = 16.0f, VALUE_SLACK = 256.0f;

struct TileInfo {
    float k_scale, v_scale, is_biased, unused;
};

// What a lane has summed over the tiles so far, relative to 2^reference and to a V scale of 1 / v_inverse.
struct Sums {
    float out[STRIPS][DIM / 8][4];
    float probability[STRIPS][2];
    float zero_point[STRIPS][2];  // INT8 values are stored plus 128. This times 128 is what that has added to `out`.
    float reference[STRIPS][2];
    float v_inverse;
};

extern __shared__ __align__(256) char shared[];

typedef u32 Scores[KEYS / 8][4];  // Of one strip: for each eight keys, two of row 0 and two of row 1.

#define FOR_EACH_ROW UNROLLED (int strip = 0; strip < STRIPS; strip++) UNROLLED (int r = 0; r < 2; r++)

INLINE u32 lane() { return threadIdx.x % 32; }
INLINE float2 from_pair(u32 pair) { return BF16 ? from_bf16_pair(pair) : from_fp16_pair(pair); }
INLINE u32 to_pair(float low, float high) { return BF16 ? to_bf16_pair(low, high) : to_fp16_pair(low, high); }

// A "quad" is the four lanes that hold one row of a matrix.
INLINE float quad_max(float x) {
    x = max_keeping_nan(x, __shfl_xor_sync(WHOLE_WARP, x, 1));
    return max_keeping_nan(x, __shfl_xor_sync(WHOLE_WARP, x, 2));
}

INLINE float quad_sum(float x) {
    x += __shfl_xor_sync(WHOLE_WARP, x, 1);
    return x + __shfl_xor_sync(WHOLE_WARP, x, 2);
}

// Where a row's 16-byte chunk lies in shared memory: eight rows of one column fall in eight different banks.
template <int ROW_BYTES> INLINE u32 swizzled(u32 row, u32 chunk) {
    return row * ROW_BYTES + (chunk ^ (ROW_BYTES == 64 ? row / 2 % 4 : row % 8)) * 16;
}

// The row of V's tile that holds a channel. In this order a lane ends with eight neighbouring channels: one store.
INLINE constexpr u32 row_of(u32 channel) { return channel & ~30 | (channel & 6) << 2 | (channel & 24) >> 2; }

// A warp copies one run of bytes, so a lane needs one address. The swizzle is linear in XOR: its steps are constants.
template <int BYTES, int ROW_BYTES, bool IS_V> INLINE void copy_tile(u32 to, const char* from) {
    const auto place_of = [](u32 byte) {
        return swizzled<ROW_BYTES>(IS_V ? row_of(byte / ROW_BYTES) : byte / ROW_BYTES, byte % ROW_BYTES / 16);
    };
    const u32 first = threadIdx.x / 32 * (BYTES / WARPS) + lane() * 16;
    to += __cvta_generic_to_shared(shared), from += first;
    UNROLLED (u32 step = 0; step < BYTES / WARPS; step += 32 * 16) {
        const u32 chunk = place_of(step) % ROW_BYTES, rows = place_of(step) - chunk;
        copy_16_bytes(to + (place_of(first) ^ chunk) + rows, from + step);
    }
}

INLINE void copy_keys(const Arguments& a, u32 tile) {
    copy_tile<K_BYTES, DIM, false>(0, a.k + (i64)tile * K_BYTES);
    const float* info = a.metadata + (i64)tile * METADATA;
    if (threadIdx.x == 0) copy_16_bytes(__cvta_generic_to_shared(shared) + AT_INFO, info);
}

INLINE void copy_values(const Arguments& a, u32 tile) {
    copy_tile<V_BYTES, V_ROW_BYTES, true>(AT_V, a.v + (i64)tile * V_BYTES);
}

// The right operands of two steps of a product, for the eight columns of `block`.
template <int ROW_BYTES> INLINE void load_operands(u32 (&b)[4], u32 tile, int block, int step) {
    const u32 own = swizzled<ROW_BYTES>(lane() % 8, lane() / 8) ^ step * 32;
    load_matrices(b, __cvta_generic_to_shared(shared) + own + tile + block * 8 * ROW_BYTES);
}

// Each thread keeps its own operands, so they need no barrier.
INLINE uint4& query_operand(int strip, int step) {
    return ((uint4*)(shared + AT_Q))[(strip * QK_STEPS + step) * THREADS + threadIdx.x];
}

// The program's queries: which head, and which row each lane holds.
struct Place {
    int block, slice, batch, head, first_slot;

    INLINE Place(const Arguments& a) {
        const u32 blocks = (a.queries + ROWS - 1) / ROWS;
        block = LISTED && a.blocks ? a.blocks[blockIdx.x] : blockIdx.x;
        slice = block / blocks, batch = (u32)slice / a.heads, head = (u32)slice % a.heads;
        first_slot = block % blocks * ROWS + threadIdx.x / 32 * 16 * STRIPS + lane() / 4;
    }

    // -1 past the last query.
    INLINE int row(const Arguments& a, int strip, int r) const {
        const int slot = first_slot + 16 * strip + 8 * r;
        if (slot >= a.queries) return -1;
        return LISTED && a.query_order ? a.query_order[(i64)slice * a.queries + slot] : slot;
    }

    INLINE float* lse(const Arguments& a, int row) const {
        return a.lse + batch * a.lse_batch + (i64)head * a.queries + row;
    }
};

// Leaves in the LSE what centring K took from each of the row's scores.
INLINE void store_mean_score(const Arguments& a, const Place& place, int row, const uint2 (&q)[DIM / 16]) {
    const float4* centre = (const float4*)(a.centres + (i64)(place.slice / a.group) * DIM) + lane() % 4;
    float sum = 0;
    UNROLLED (int g = 0; g < DIM / 16; g++) {
        const float2 low = from_pair(q[g].x), high = from_pair(q[g].y);
        const float4 c = centre[4 * g];
        sum += low.x * c.x + low.y * c.y + high.x * c.z + high.y * c.w;
    }
    sum = quad_sum(sum);
    if (row >= 0 && lane() % 4 == 0) *place.lse(a, row) = sum * a.log2_scale;
}

// A lane holds channels 16 g + 4 (lane % 4) + 0..3 of two rows, before and after. The matrix unit rotates each group
// of 16 channels, and sums and differences mix the groups.
INLINE void rotate(const Arguments& a, const uint2 (&q)[2][DIM / 16], float (&rotated)[2][DIM / 16][4]) {
    UNROLLED (int g = 0; g < DIM / 16; g++) UNROLLED (int half = 0; half < 2; half++) {
        const int column = lane() / 8 * 4 + 2 * half + lane() / 4 % 2;
        const uint2 signs = *(const uint2*)(a.rotation + column * DIM + 16 * g + lane() % 4 * 4);
        const u32 left[4] = {q[0][g].x, q[1][g].x, q[0][g].y, q[1][g].y};
        u32 c[4] = {};
        BF16 ? mma_bf16(c, left, signs.x, signs.y) : mma_fp16(c, left, signs.x, signs.y);
        UNROLLED (int i = 0; i < 4; i++) rotated[i / 2][g][2 * half + i % 2] = __uint_as_float(c[i]);
    }
    UNROLLED (int bit = 1; bit < DIM / 16; bit *= 2) UNROLLED (int g = 0; g < DIM / 16; g++) {
        if (g & bit) continue;
        UNROLLED (int i = 0; i < 8; i++) {
            float &x = rotated[i / 4][g][i % 4], &y = rotated[i / 4][g + bit][i % 4];
            const float difference = x - y;
            x += y, y = difference;
        }
    }
}

INLINE void quantise_queries(const Arguments& a, const Place& place, float (&q_scales)[STRIPS][2]) {
    const unsigned short* head = a.q + place.batch * a.q_batch + place.head * a.q_head;
    UNROLLED (int strip = 0; strip < STRIPS; strip++) {
        uint2 q[2][DIM / 16];
        UNROLLED (int r = 0; r < 2; r++) {
            const int row = place.row(a, strip, r);
            UNROLLED (int g = 0; g < DIM / 16; g++) {
                const int channel = 16 * g + lane() % 4 * 4;
                const bool inside = row >= 0 && channel < a.head_dim;
                q[r][g] = inside ? *(const uint2*)(head + row * a.q_token + channel) : uint2{};
            }
        }
        if (a.lse) UNROLLED (int r = 0; r < 2; r++) store_mean_score(a, place, place.row(a, strip, r), q[r]);
        float rotated[2][DIM / 16][4];
        rotate(a, q, rotated);
        u32 bytes[QK_STEPS][4];
        UNROLLED (int r = 0; r < 2; r++) {
            float largest = 0;
            UNROLLED (int i = 0; i < DIM / 4; i++) largest = max_keeping_nan(largest, fabsf(rotated[r][i / 4][i % 4]));
            const float scale = quad_max(largest) * (1.0f / 127) + SCALE_FLOOR;
            const float factor = reciprocal(a.log2_scale < 0 ? -scale : scale);
            q_scales[strip][r] = scale * fabsf(a.log2_scale);
            UNROLLED (int g = 0; g < DIM / 16; g++) {
                const float(&x)[4] = rotated[r][g];
                bytes[g / 2][g % 2 * 2 + r] = to_s8(x[0] * factor, x[1] * factor, x[2] * factor, x[3] * factor);
            }
        }
        UNROLLED (int step = 0; step < QK_STEPS; step++)
            query_operand(strip, step) = {bytes[step][0], bytes[step][1], bytes[step][2], bytes[step][3]};
    }
}

// Each score comes out as the bits of ROUNDER + score.
INLINE void multiply_keys(Scores (&scores)[STRIPS]) {
    UNROLLED (int strip = 0; strip < STRIPS; strip++) UNROLLED (int i = 0; i < KEYS / 2; i++)
        scores[strip][i / 4][i % 4] = ROUNDER_BITS;
    UNROLLED (int step = 0; step < QK_STEPS; step += 2) {
        uint4 q[STRIPS][2];
        UNROLLED (int i = 0; i < 2 * STRIPS; i++) q[i / 2][i % 2] = query_operand(i / 2, step + i % 2);
        UNROLLED (int block = 0; block < KEYS / 8; block++) {
            u32 k[4];
            load_operands<DIM>(k, 0, block, step);
            UNROLLED (int j = 0; j < 2; j++) UNROLLED (int strip = 0; strip < STRIPS; strip++) {
                const uint4 x = q[strip][j];
                mma_s8(scores[strip][block], {x.x, x.y, x.z, x.w}, k[2 * j], k[2 * j + 1]);
            }
        }
    }
}

// A row's highest score in a tile, and the line that takes its scores to exponents whose largest is PEAK. With FP8
// it takes them to the probabilities' own bytes instead: a float's bits are nearly its logarithm.
struct Line {
    float top, slope, offset;
};

INLINE Line fit_line(const Scores& scores, int r, float scale) {
    int bits = scores[0][2 * r];
    UNROLLED (int i = 1; i < KEYS / 4; i++) bits = max(bits, (int)scores[i / 2][2 * r + i % 2]);
    bits = max(bits, __shfl_xor_sync(WHOLE_WARP, bits, 1));
    const float highest = __int_as_float(max(bits, __shfl_xor_sync(WHOLE_WARP, bits, 2)));
    const float slope = fminf(scale, STEEPEST_SCALE) * (FORM == FP8 ? 8 : 1);
    return {__fmul_rn(highest - ROUNDER, scale), slope, __fmaf_rd(-highest, slope, PEAK)};
}

// The same for a tile with biases. It rewrites the scores, and with FP8 takes true exponentials.
INLINE Line add_biases(Scores& scores, int r, float scale, const float2* biases) {
    float x[KEYS / 4], top = LOWEST_MAX;
    UNROLLED (int i = 0; i < KEYS / 4; i++) {
        const float2 bias = biases[i / 2 * 4];
        x[i] = (__uint_as_float(scores[i / 2][2 * r + i % 2]) - ROUNDER) * scale + (i % 2 ? bias.y : bias.x);
        top = max_keeping_nan(top, x[i]);
    }
    top = quad_max(top);
    UNROLLED (int i = 0; i < KEYS / 4; i++) {
        x[i] -= top;
        if constexpr (FORM == FP8) x[i] = fp8_byte(power_of_two(x[i] + HEADROOM));
        scores[i / 2][2 * r + i % 2] = __float_as_uint(x[i]);
    }
    return {top, 1, FORM == FP8 ? 0 : PEAK};
}

// Moves the references up to this tile, and the sums with them. After the first tile that is rare.
INLINE void move_references(Sums& sums, const Line (&lines)[STRIPS][2], float v_scale) {
    const float v_inverse = fminf(sums.v_inverse, reciprocal(v_scale));
    const float v_decay = v_inverse * reciprocal(sums.v_inverse);
    sums.v_inverse = v_inverse;
    FOR_EACH_ROW {
        const float reference = fmaxf(sums.reference[strip][r], lines[strip][r].top);
        const float decay = power_of_two(sums.reference[strip][r] - reference);
        sums.reference[strip][r] = reference;
        sums.probability[strip][r] *= decay;
        sums.zero_point[strip][r] *= decay * v_decay;
        UNROLLED (int i = 0; i < DIM / 4; i++) sums.out[strip][i / 2][2 * r + i % 2] *= decay * v_decay;
    }
}

// For an INT8 tile with biases, after `add_biases`. It sums the row's probabilities unrounded, and then multiplies each
// by what packing has divided its value by. So the 8 bits go to the keys that add most to the result.
INLINE void add_levels(Scores& scores, int r, const float2* levels, Line& line, float reference, float& probability) {
    float x[KEYS / 4], sum = 0, top = LOWEST_MAX;
    UNROLLED (int i = 0; i < KEYS / 4; i++) {
        const float2 level = levels[i / 2 * 4];
        x[i] = __uint_as_float(scores[i / 2][2 * r + i % 2]);
        sum += power_of_two(x[i]);
        x[i] += i % 2 ? level.y : level.x;
        top = fmaxf(top, x[i]);
    }
    probability += sum * power_of_two(line.top - reference + (HEADROOM + SUM_SHIFT));
    top = quad_max(top);
    UNROLLED (int i = 0; i < KEYS / 4; i++) scores[i / 2][2 * r + i % 2] = __float_as_uint(x[i]);
    line.top += top, line.offset -= top;
}

// Where a key stands out, INT8 probabilities are dithered. Its faint neighbours would otherwise all round down, and
// lose up to an eighth of the tile's sum. K is centred, so a typical score is 0.
INLINE void to_operand(const Scores& scores, const Line (&lines)[2], float dither_from, u32 (&operand)[PV_STEPS][4]) {
    constexpr int IN_A_WORD = FORM == FP16 ? 2 : 4;
    UNROLLED (int word = 0; word < 2 * PV_STEPS; word++) UNROLLED (int r = 0; r < 2; r++) {
        float p[4];
        UNROLLED (int i = 0; i < IN_A_WORD; i++) {
            const float score = __uint_as_float(scores[(IN_A_WORD * word + i) / 2][2 * r + i % 2]);
            p[i] = score * lines[r].slope + lines[r].offset;
            if (FORM != FP8) p[i] = power_of_two(p[i]);
            const float dither = __saturatef(lines[r].top - dither_from);
            if (FORM == INT8) p[i] += dither * (((4 * word + i) * 7 % 16 - 7.5f) / 16);
        }
        operand[word / 2][word % 2 * 2 + r] = FORM == FP16 ? to_fp16_pair(p[0], p[1]) : to_u8(p[0], p[1], p[2], p[3]);
    }
}

// This lane's share of the sum of row r's probabilities, as they were rounded.
INLINE float sum_of_row(const u32 (&operand)[PV_STEPS][4], int r) {
    if constexpr (FORM == FP8) {  // By a product with quarters, since each lane of the quad gets the whole sum.
        u32 quarters[2] = {};
        UNROLLED (int step = 0; step < PV_STEPS; step++) mma_fp8(quarters, operand[step], 0x28282828, 0x28282828);
        return from_fp16_pair(quarters[r]).x;
    }
    u32 sum = FORM == INT8 ? add_bytes(operand[0][r], 0) : operand[0][r];
    UNROLLED (int i = 1; i < 2 * PV_STEPS; i++) {
        const u32 word = operand[i / 2][i % 2 * 2 + r];
        sum = FORM == INT8 ? add_bytes(word, sum) : add_fp16_pairs(word, sum);
    }
    return FORM == INT8 ? __uint_as_float(sum) : from_fp16_pair(sum).x + from_fp16_pair(sum).y;
}

// Adds the tile's second product to the sums. Each is summed apart, since each has its own scales.
// `levelled` is 1 after `add_levels`, else 0: given a bool, the compiler makes two copies of this.
INLINE void add_tile(
    const Scores (&scores)[STRIPS], const Line (&lines)[STRIPS][2], float v_scale, float levelled, Sums& sums
) {
    u32 p[STRIPS][PV_STEPS][4];
    float weights[STRIPS][2];
    const float dither_from = DITHER_FROM - 1e38f * levelled;  // With biases and levels, no score is typical.
    UNROLLED (int strip = 0; strip < STRIPS; strip++) to_operand(scores[strip], lines[strip], dither_from, p[strip]);
    FOR_EACH_ROW {
        const float lead = lines[strip][r].top - sums.reference[strip][r];
        const float weight = power_of_two(FORM == INT8 ? lead + WEIGHT_SHIFT : lead), sum = sum_of_row(p[strip], r);
        weights[strip][r] = weight * (v_scale * sums.v_inverse);
        sums.probability[strip][r] += sum * (FORM == INT8 ? weight * (1 - levelled) : weight);
        if (FORM == INT8) sums.zero_point[strip][r] += sum * weights[strip][r];
    }
    UNROLLED (int block = 0; block < DIM / 8; block++) {
        u32 product[STRIPS][FORM == INT8 ? 4 : 2] = {};
        UNROLLED (int step = 0; step < PV_STEPS; step += 2) {
            u32 v[4];
            load_operands<V_ROW_BYTES>(v, AT_V, block, step);
            UNROLLED (int j = 0; j < 2; j++) UNROLLED (int strip = 0; strip < STRIPS; strip++)
                MULTIPLY_VALUES(product[strip], p[strip][step + j], v[2 * j], v[2 * j + 1]);
        }
        FOR_EACH_ROW {
            const u32* c = product[strip];
            float2 x = from_fp16_pair(c[r]);
            if constexpr (FORM == INT8) x = {__uint_as_float(c[2 * r]), __uint_as_float(c[2 * r + 1])};
            sums.out[strip][block][2 * r] += x.x * weights[strip][r];
            sums.out[strip][block][2 * r + 1] += x.y * weights[strip][r];
        }
    }
}

INLINE void store_rows(const Arguments& a, const Place& place, const Sums& sums) {
    unsigned short* head = a.out + place.batch * a.out_batch + place.head * a.head_dim;
    const float* channel_scales = a.channel_scales + (i64)(place.slice / a.group) * DIM;
    FOR_EACH_ROW {
        const float sum = quad_sum(sums.probability[strip][r]), reference = sums.reference[strip][r];
        const float zero = FORM == INT8 ? 128 * quad_sum(sums.zero_point[strip][r]) : 0;
        // A row that sees no key gives zeros, as in SDPA.
        const float inverse = sum == 0 && reference == LOWEST_MAX ? 0 : reciprocal(sum);
        const int row = place.row(a, strip, r);
        if (row < 0) continue;
        float nan_unless_finite = 0;
        UNROLLED (int g = 0; g < DIM / 32; g++) {
            const int channel = 32 * g + lane() % 4 * 8;
            u32 pairs[4];
            UNROLLED (int j = 0; j < 4; j++) {
                const float* x = sums.out[strip][4 * g + j] + 2 * r;
                float2 scales = {reciprocal(sums.v_inverse), reciprocal(sums.v_inverse)};
                if (FORM == INT8 && a.channel_scales) {
                    const float2 own = __ldg((const float2*)(channel_scales + channel) + j);
                    scales.x *= own.x, scales.y *= own.y;
                }
                pairs[j] = to_pair((x[0] - zero) * inverse * scales.x, (x[1] - zero) * inverse * scales.y);
                nan_unless_finite += from_pair(pairs[j]).x * 0;
                nan_unless_finite += from_pair(pairs[j]).y * 0;
            }
            if (channel < a.head_dim)
                *(uint4*)(head + row * a.out_token + channel) = {pairs[0], pairs[1], pairs[2], pairs[3]};
        }
        if (nan_unless_finite != 0) *a.alarm = 1;
        if (a.lse && lane() % 4 == 0) {
            float* lse = place.lse(a, row);
            *lse = (*lse + reference + (__log2f(sum) - (HEADROOM + SUM_SHIFT))) * 0.69314718f;
        }
    }
}

// V's tile arrives during the first product, and the next of K during the second. Two programs share a core and run
// out of step, so one's softmax overlaps the other's products.
extern "C" __global__ void __launch_bounds__(THREADS, 2) attend_mma(const Arguments a) {
    const Place place(a);
    const u32 first_tile = place.slice / a.group * a.key_tiles;
    const int* list = a.tile_lists + (i64)place.block * a.list_length;
    const int count = LISTED ? a.tile_counts[place.block] : a.key_tiles;
    if (count == 0) return;

    const auto tile_at = [&](int index) { return LISTED ? __ldg(list + index) : index; };
    int index = 0, tile = tile_at(0);
    copy_keys(a, first_tile + tile);
    float q_scales[STRIPS][2];
    quantise_queries(a, place, q_scales);
    Sums sums = {};
    sums.v_inverse = 1 / SCALE_FLOOR;
    FOR_EACH_ROW sums.reference[strip][r] = LOWEST_MAX;
    do {
        await_copies();
        copy_values(a, first_tile + tile);
        const int next = tile_at(min(index + 1, count - 1));
        Scores scores[STRIPS];
        multiply_keys(scores);

        const TileInfo info = *(const TileInfo*)(shared + AT_INFO);
        const bool is_summary = LISTED && a.summary_biases && tile >= a.first_summary;
        const float biased = fmaxf(info.is_biased, is_summary);
        Line lines[STRIPS][2];
        if (__builtin_expect(biased != 0, 0)) {
            const i64 summary = (i64)place.block * (a.key_tiles - a.first_summary) + tile - a.first_summary;
            const float* own = a.metadata + (i64)(first_tile + tile) * METADATA + KEY_BIASES;
            const float2* biases = (const float2*)(is_summary ? a.summary_biases + summary * KEYS : own) + lane() % 4;
            FOR_EACH_ROW lines[strip][r] = add_biases(scores[strip], r, q_scales[strip][r] * info.k_scale, biases);
        } else {
            FOR_EACH_ROW lines[strip][r] = fit_line(scores[strip], r, q_scales[strip][r] * info.k_scale);
        }
        bool outgrown = info.v_scale * sums.v_inverse > VALUE_SLACK;
        FOR_EACH_ROW outgrown |= lines[strip][r].top - sums.reference[strip][r] > SCORE_SLACK;
        if (__builtin_expect(__any_sync(WHOLE_WARP, outgrown), 0)) move_references(sums, lines, info.v_scale);
        if (__builtin_expect(FORM == INT8 && biased != 0, 0)) {
            const float* own = a.metadata + (i64)(first_tile + tile) * METADATA + KEY_LEVELS;
            FOR_EACH_ROW add_levels(
                scores[strip], r, (const float2*)own + lane() % 4, lines[strip][r], sums.reference[strip][r],
                sums.probability[strip][r]
            );
        }

        await_copies();
        copy_keys(a, first_tile + next);  // The last tile is fetched twice, which is 2% faster than a branch.
        add_tile(scores, lines, info.v_scale, biased, sums);
        tile = LISTED ? next : index + 1;
    } while (++index < count);
    await_copies();
    store_rows(a, Place(a), sums);  // Found anew, so that the loop keeps no registers for it.
}
