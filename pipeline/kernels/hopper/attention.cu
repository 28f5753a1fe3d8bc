// Flash attention for heads of 128, for every lane of a pack in one launch, reading each prefix where it
// lies. The two warpgroups take turns at the tensor cores, so that one's softmax runs under the other's
// products.

constexpr int TILE = 128;  // keys
using TileRing = Ring<3, 2 * BOX_BYTES>;

// One row of `Pack.table`.
struct Stored {
    const TensorMap* map;
    i64 depth;
};
struct Segment {
    i64 tokens;
    Stored keys, values;
};
struct Span {
    i64 start, rows;
};
struct Lane {
    i64 start, rows, causal, segments;
    Span peers[2];  // An absent one has no rows.
    Segment prefix[12];
};

struct Attention {
    const bf16* qkv;
    bf16* out;
    const Lane* table;
    Works works;
    int width, key_width, layer;  // Several heads of queries may share each head of keys.
};

// The block of rows, and the first channel of the head, that a work stands for.
struct Head {
    int block, column;
    bool is_short;

    __device__ Head(const Works& works, int work) : is_short(work >= works.whole()) {
        int within = is_short ? work - works.whole() : work,
            blocks = is_short ? works.short_blocks : works.blocks;
        block = (is_short ? works.blocks : 0) + within % blocks;
        column = within / blocks * 128;
    }

    __device__ int row() const { return block * BLOCK_ROWS + own_row(is_short); }
};

// Walks the tiles of a block's keys: each segment of its prefix, each of its peers, and its lane's own rows.
struct Walk {
    const Lane* lane;
    int segments, own_tokens, segment = 0, start = 0, tokens;

    __device__ Walk(const Lane* lane, int block)
        : lane(lane),
          segments(lane->segments + (lane->peers[0].rows > 0) + (lane->peers[1].rows > 0)),
          own_tokens(lane->rows) {
        if (lane->causal) own_tokens = min(own_tokens, (block + 1) * BLOCK_ROWS - int(lane->start));
        enter();
    }

    __device__ void enter() {
        int peer = segment - lane->segments;
        tokens = segment >= segments ? own_tokens
                 : peer < 0          ? lane->prefix[segment].tokens
                                     : lane->peers[peer].rows;
    }

    __device__ bool own() const { return segment == segments; }

    __device__ bool advance() {
        if ((start += TILE) < tokens) return true;
        start = 0, ++segment;
        enter();
        return segment <= segments;
    }
};

// A segment's map is written by an ordinary copy, at an address that another map may have had before.
DEVICE void acquire(const TensorMap* map) {
    asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(map) : "memory");
}

DEVICE void fetch(TileRing& ring, const TensorMap* map, int column, int row, int layer) {
    ring.await_room();
    copy_box_to_both(ring.tile() + blockIdx.x % 2 * BOX_BYTES, ring.full(), map, column + blockIdx.x % 2 * 64,
                     row, layer);
    ring.advance();
}

DEVICE void produce(const TensorMap* own, const Attention& a, int block, int column, TileRing& keys,
                    TileRing& values) {
    Walk walk(a.table + block, block);
    column = column / (a.width / a.key_width * 128) * 128;
    for (int i = 0; i < walk.lane->segments; ++i) {
        Segment segment = walk.lane->prefix[i];
        acquire(segment.keys.map), acquire(segment.values.map);
        for (int row = 0; row < segment.tokens; row += TILE) {
            fetch(keys, segment.keys.map, column, row, segment.keys.depth > 1 ? a.layer : 0);
            fetch(values, segment.values.map, column, row, segment.values.depth > 1 ? a.layer : 0);
        }
    }
    for (int i = 0; i < 3; ++i) {
        Span span = i < 2 ? walk.lane->peers[i] : Span{walk.lane->start, walk.own_tokens};
        for (int row = span.start, end = row + span.rows; row < end; row += TILE) {
            fetch(keys, own, a.width + column, row, 0);
            fetch(values, own, a.width + a.key_width + column, row, 0);
        }
    }
}

// sums (+)= left, from registers, times a tile of keys or, transposed, of values.
template <int TRANSPOSED>
DEVICE void multiply_tile(float (&sums)[64], const u32 (&left)[32], TileRing& ring, bool keep) {
    u64 tile = operand(ring.tile());
    mma_begin();
    EACH (i, 8) {
        u64 right = tile + (TRANSPOSED ? 128 * i : i / 4 * (BOX_BYTES >> 4) + i % 4 * 2);
        asm volatile(
            "{ .reg .pred keep; setp.ne.b32 keep, %69, 0;"
            "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 " NAMES_64
            ", {%64,%65,%66,%67}, %68, keep, 1, 1, %70; }"
            : SUMS_64("+f", sums, 0)
            : "r"(left[4 * i]), "r"(left[4 * i + 1]), "r"(left[4 * i + 2]), "r"(left[4 * i + 3]), "l"(right),
              "r"(int(keep || i)), "n"(TRANSPOSED));
    }
    mma_commit();
    ring.advance();
}

// In a thread's 64 scores or sums, element i is in its row `i / 2 % 2` and at column `i / 4 * 8 + i % 2`,
// plus twice its place among the row's four threads.
struct Softmax {
    static constexpr float SCALE = 1.44269504f / 11.3137085f;  // for powers of two, over the root of 128
    static constexpr float HEAVY = 256;
    static constexpr int RUN = 16;  // as many weights as there are spare registers for
    float peak[2], mass[2] = {0, 0}, decay[2];

    __device__ static int at(int half, int i) { return i / 2 * 4 + 2 * half + i % 2; }

    __device__ static float top(const float (&scores)[64], int half, int start, int count) {
        float highest = scores[at(half, start)];
        EACH (i, count) highest = fmaxf(highest, scores[at(half, start + i)]);
        return row_max(highest) * SCALE;
    }

    __device__ Softmax(const float (&first)[64]) : peak{top(first, 0, 0, 32), top(first, 1, 0, 32)} {}

    // Returns the sum of the weights.
    __device__ float raise(const float (&scores)[64], int half, int start, float (&weights)[RUN]) const {
        EACH (i, RUN) weights[i] = power_of_two(scores[at(half, start + i)] * SCALE - peak[half]);
        float sum = weights[0];
        EACH (i, RUN - 1) sum += weights[i + 1];
        return sum;
    }

    // Turns scores into weights. Any peak serves so long as no weight overflows, so a row's highest score
    // is sought only when a run of its weights comes out heavy, and that run is then made again.
    __device__ void weigh(float (&scores)[64]) {
        decay[0] = decay[1] = 1;
        EACH (run, 64 / RUN) {
            int half = run % 2, start = run / 2 * RUN;
            float weights[RUN], sum = raise(scores, half, start, weights);
            if (__any_sync(~0u, sum > HEAVY)) {
                float highest = top(scores, half, start, RUN);
                highest = row_max(sum) > HEAVY ? highest : peak[half];
                float shrink = power_of_two(peak[half] - highest);
                peak[half] = highest;
                decay[half] *= shrink;
                mass[half] *= shrink;
                EACH (i, start) scores[at(half, i)] *= shrink;
                sum = raise(scores, half, start, weights);
            }
            mass[half] += sum;
            EACH (i, RUN) scores[at(half, start + i)] = weights[i];
        }
    }

    __device__ void rescale(float (&sums)[64]) const {
        if (__any_sync(~0u, decay[0] < 1 || decay[1] < 1))
            EACH (i, 64) sums[i] *= decay[i / 2 % 2];
    }
};

// `last` is the last of its lane's keys that the thread's first row may see.
DEVICE void hide_unseen(float (&scores)[64], const Walk& walk, bool causal, int last) {
    int visible = walk.tokens - walk.start;
    causal = causal && walk.own();
    if (visible >= TILE && !causal) return;
    EACH (half, 2) {
        int limit = (causal ? min(visible, last + 8 * half + 1 - walk.start) : visible) - threadIdx.x % 4 * 2;
        EACH (i, 32)
            if (i / 2 * 8 + i % 2 >= limit) scores[i / 2 * 4 + 2 * half + i % 2] = __int_as_float(0xFF800000);
    }
}

DEVICE void narrow(const float (&scores)[64], u32 (&weights)[32]) {
    EACH (i, 32) weights[i] = to_bf16(scores[2 * i], scores[2 * i + 1]);
}

DEVICE void load_query(const Attention& a, int work, u32 (&query)[32]) {
    Head head(a.works, work);
    int stride = a.width + 2 * a.key_width;
    const u32* from = (const u32*)(a.qkv + i64(head.row()) * stride + head.column) + threadIdx.x % 4;
    EACH (i, 32) query[i] = __ldg(from + i % 2 * 4 * stride + i / 2 * 4);
}

// Neighbouring threads trade halves, so that each store fills whole 32-byte sectors.
DEVICE void store_row(bf16* to, const float (&sums)[64], int half, float scale) {
    bool odd = threadIdx.x % 2;
    EACH (i, 8) {
        const float* at = sums + 8 * i + 2 * half;
        u32 low = to_bf16(at[0] * scale, at[1] * scale), high = to_bf16(at[4] * scale, at[5] * scale);
        u32 traded = __shfl_xor_sync(~0u, odd ? low : high, 1);
        *(uint2*)(to + 16 * i + 8 * odd + threadIdx.x % 4 / 2 * 4) =
            odd ? uint2{traded, high} : uint2{low, traded};
    }
}

DEVICE void await_turn(int group) { asm volatile("bar.sync %0, 256;" ::"r"(group) : "memory"); }
DEVICE void pass_turn(int group) { asm volatile("bar.arrive %0, 256;" ::"r"(3 - group) : "memory"); }

// In a short block, the second warpgroup only lets the tiles and its turns go by.
DEVICE void rest(Walk walk, TileRing& keys, TileRing& values) {
    keys.let_pass();
    while (walk.advance()) {
        await_turn(2);
        pass_turn(2);
        keys.let_pass();
        values.let_pass();
    }
    values.let_pass();
}

KERNEL attend(const __grid_constant__ TensorMap own, const Attention a) {
    TileRing keys(shared_base(), shared_base() + 12 * BOX_BYTES);
    TileRing values(shared_base() + 6 * BOX_BYTES, shared_base() + 12 * BOX_BYTES + 64);
    int group = warpgroup(), work = a.works.first();
    cluster_sync();
    if (group == 0) {
        become_producer();
        for (; threadIdx.x == 0 && work < a.works.count(); work = a.works.after(work)) {
            Head head(a.works, work);
            produce(&own, a, head.block, head.column, keys, values);
        }
        cluster_sync();
    } else {
        become_consumer();
        if (group == 2) pass_turn(group);
        u32 query[32], weights[32];
        int works = group == 1 ? a.works.count() : a.works.whole();
        if (work < works) load_query(a, work, query);
        for (; work < works; work = a.works.after(work)) {
            Head head(a.works, work);
            int row = head.row();
            Walk walk(a.table + head.block, head.block);
            bool causal = walk.lane->causal;
            int last = row - walk.lane->start;
            float scores[64], sums[64] = {};

            keys.await_tile();
            multiply_tile<0>(scores, query, keys, false);
            mma_wait<0>(), pin(scores), keys.release_previous();
            hide_unseen(scores, walk, causal, last);
            Softmax softmax(scores);
            softmax.weigh(scores);
            narrow(scores, weights);

            // Each round scores the next keys while it adds up the last values.
            while (walk.advance()) {
                keys.await_tile();
                await_turn(group);
                pin(sums);
                multiply_tile<0>(scores, query, keys, false);
                values.await_tile();
                multiply_tile<1>(sums, weights, values, true);
                pass_turn(group);
                mma_wait<1>(), pin(scores), keys.release_previous();
                hide_unseen(scores, walk, causal, last);
                softmax.weigh(scores);
                // Never taken. Without a branch that needs the softmax, ptxas hoists the wait below.
                if (softmax.mass[0] + softmax.mass[1] < 0) __trap();
                mma_wait<0>(), pin(sums), values.release_previous();
                softmax.rescale(sums);
                narrow(scores, weights);
            }

            load_query(a, min(a.works.after(work), works - 1), query);
            values.await_tile();
            pin(sums);
            multiply_tile<1>(sums, weights, values, true);
            mma_wait<0>(), pin(sums), values.release_previous();
            EACH (half, 2) {
                bf16* to = a.out + i64(row + 8 * half) * a.width + head.column;
                store_row(to, sums, half, __fdividef(1, row_sum(softmax.mass[half])));
            }
        }
        for (; work < a.works.count(); work = a.works.after(work)) {
            int block = Head(a.works, work).block;
            rest(Walk(a.table + block, block), keys, values);
        }
        cluster_sync();
    }
}
