// The experts' products. The producer gathers each tile's rows, and the epilogue scatters them.
//
// `order` lists the parts in tiles of 128, each of one expert. A cluster takes two such tiles under one tile
// of columns. If an expert has an odd one left, a cluster takes that as a short block under two tiles of
// columns, so that every turn is as long as any other. An expert's turns are neighbours, and share L2.

// The copy engine cannot gather. So all the producer's threads copy rows, and each arrives once it has.
using GatherRing = Ring<4, 3 * BOX_BYTES, 128, 2 * BOX_BYTES>;

struct Grouped {
    const char* x;
    const float* row_scales;     // in int8
    const float* column_scales;  // likewise
    bf16* out;
    const int* order;
    const int* starts;  // from the bank's first expert on
    int experts, columns, inner_bytes, parts_per_row;
};

// Walks this cluster's works. `columns` must be a multiple of 512.
struct Cursor {
    int turn = blockIdx.x / 2 - gridDim.x / 2, expert = 0, slot, tile = 1;
    bool is_short = false;

    __device__ bool advance(const Grouped& g) {
        if (is_short && tile % 2 == 0) return ++tile;
        turn += gridDim.x / 2;
        int pairs = g.columns / 512, origin = __ldg(g.starts);
        while (expert < g.experts && turn >= (__ldg(g.starts + expert + 1) - origin) * pairs) ++expert;
        if (expert == g.experts) return false;
        int start = __ldg(g.starts + expert), tiles = __ldg(g.starts + expert + 1) - start;
        int own = turn - (start - origin) * pairs, within = own % tiles, whole = tiles / 2;
        is_short = within == 2 * whole;
        bool second = !is_short && within >= whole;
        tile = own / tiles * 2 + second;
        slot = 128 * start + BLOCK_ROWS * (is_short ? whole : within - second * whole);
        return true;
    }
};

// With SwiGLU, a tile is 128 of the gate's columns and the same 128 of the other's.
template <bool GATED>
DEVICE int weight_row(const Grouped& g, int tile, int half) {
    return GATED ? 128 * tile + g.columns / 2 * half : 256 * tile + 128 * half;
}

// Eight threads copy each row's 128 bytes, to where the copy engine's swizzle would have put them. Padding is
// filled with zeros, which take less power, and the card is at its limit.
template <bool GATED, Format FORMAT>
DEVICE void gather(GatherRing& ring, const TensorMap* weights, const Grouped& g, const Cursor& at) {
    int row = threadIdx.x / 8, piece = threadIdx.x % 8;
    u32 from[8], live = 0, to = row * 128 + (piece ^ row % 8) * 16;
    EACH (i, 8) {
        int part = at.is_short && i >= 4 ? -1 : __ldg(g.order + at.slot + block_row(at.is_short) + 16 * i + row);
        from[i] = u32(max(part, 0)) / g.parts_per_row * (g.inner_bytes / 16) + piece;
        live |= (part >= 0) << i;
    }
    int first_row = weight_row<GATED>(g, at.tile, blockIdx.x % 2);
    _Pragma("unroll 1") for (int byte = 0; byte < g.inner_bytes; byte += 128, ring.advance()) {
        ring.await_empty();
        if (threadIdx.x == 0) {
            ring.expect_copies();
            copy_box_to_both(ring.tile() + (1 + blockIdx.x % 2) * BOX_BYTES, ring.full(), weights,
                             FORMAT == FULL ? byte / 2 : byte, first_row, at.expert);
        }
        EACH (i, 8)
            if (i < 4 || !at.is_short)
                asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(ring.tile() + to + 2048 * i),
                             "l"(g.x + byte + u64(from[i]) * 16), "r"(live >> i & 1 ? 16 : 0)
                             : "memory");
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(ring.full()) : "memory");
    }
}

template <bool GATED>
DEVICE void scatter(const Grouped& g, const Cursor& at, const int (&parts)[2], Sums& sums) {
    int width = GATED ? g.columns / 2 : g.columns;
    EACH (half, 2) {
        if (parts[half] < 0) continue;
        bf16* to = g.out + i64(parts[half]) * width + (GATED ? 128 : 256) * at.tile + threadIdx.x % 4 * 8;
        EACH (group, (GATED ? 4 : 8)) {
            Eight values;
            EACH (i, 8) {
                values.at[i] = sums(half, group, i);
                if constexpr (GATED) values.at[i] = swiglu_of(values.at[i], sums(half, group + 4, i));
            }
            __stcs((uint4*)(to + 32 * group), values.packed());  // It would push the rows out of L2.
        }
    }
}

template <bool GATED, Format FORMAT>
DEVICE void multiply_parts(GatherRing& ring, int group, const Grouped& g, const Cursor& at) {
    int parts[2];
    float scales[2];
    EACH (half, 2) {
        parts[half] = __ldg(g.order + at.slot + own_row(at.is_short) + 8 * half);
        if (FORMAT == INT8) scales[half] = __ldg(g.row_scales + u32(max(parts[half], 0)) / g.parts_per_row);
    }
    Sums sums;
    if constexpr (FORMAT == INT8) {
        int integers[128] = {};
        consume<INT8>(ring, group, integers, g.inner_bytes, false);
        EACH (i, 128) sums.all[i] = integers[i];
        const float* own = g.column_scales + at.expert * g.columns + threadIdx.x % 4 * 8;
        EACH (eighth, 8) {
            Eight columns(own + weight_row<GATED>(g, at.tile, eighth / 4) + eighth % 4 * 32);
            EACH (half, 2)
                EACH (i, 8) sums(half, eighth, i) *= scales[half] * columns.at[i];
        }
    } else {
        consume<FULL>(ring, group, sums.all, g.inner_bytes, false);
    }
    scatter<GATED>(g, at, parts, sums);
}

template <bool GATED, Format FORMAT>
DEVICE void grouped(const TensorMap* weights, const Grouped& g) {
    GatherRing ring(shared_base(), shared_base() + 12 * BOX_BYTES);
    int group = warpgroup();
    cluster_sync();
    if (group == 0) {
        become_producer();
        for (Cursor at; at.advance(g);) gather<GATED, FORMAT>(ring, weights, g, at);
        asm volatile("cp.async.wait_all;" ::: "memory");
        cluster_sync();  // Neither block may leave while the other can still signal it.
    } else {
        become_consumer();
        for (Cursor at; at.advance(g);) {
            if (at.is_short && group == 2)
                for (int byte = 0; byte < g.inner_bytes; byte += 128) ring.let_pass();
            else
                multiply_parts<GATED, FORMAT>(ring, group, g, at);
        }
        cluster_sync();
    }
}

KERNEL expert_swiglu(const __grid_constant__ TensorMap weights, const __grid_constant__ Grouped g) {
    grouped<true, CHOSEN_FORMAT>(&weights, g);
}

KERNEL expert_project(const __grid_constant__ TensorMap weights, const __grid_constant__ Grouped g) {
    grouped<false, CHOSEN_FORMAT>(&weights, g);
}
