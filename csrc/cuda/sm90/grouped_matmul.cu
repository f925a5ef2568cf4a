// grouped_matmul on Hopper.
#include "cuda/sm90/grouped.cuh"

namespace fl::sm90 {
namespace grouped {
namespace {

struct Matmul {
    static constexpr int JOBS_IN_HAND = 2; // they are long, so a block that took more could finish late
    fl_grouped_matmul_problem p;
    Tokens tokens;
    struct {
        TensorMap a, b; // b has a head for each expert, so that its edges are the expert's own
    } maps[2];

    FL_DEVICE void prepare(Shared &) const {}
    FL_DEVICE Job job(const Shared &, int index) const { return Tiles::job(p, index); }

    FL_DEVICE bool is_narrow(const Job &job) const { return Tiles::col_of(p, job.col, COLS / 2) >= p.n; }

    // The loads must not wait for each other, as load_any's would.
    template <typename Bias>
    FL_DEVICE void post_bias(Notice &notice, const Job &job) const {
        const auto bias = tabulate<COLS / 32>([&](int i) {
            return fl::load<Bias, 1>(p.bias, job.expert,
                                     min(Tiles::col_of(p, job.col, 32 * i + lane_index()), (int)p.n - 1))[0];
        });
        UNROLLED (i, COLS / 32) notice.bias[32 * i + lane_index()] = bias[i];
    }

    FL_DEVICE void post(Notice &notice, const Job &job) const {
        if (!p.bias.data) return;
        if (p.bias.dtype == FL_FLOAT32) return post_bias<float>(notice, job);
        p.bias.dtype == FL_BFLOAT16 ? post_bias<nv_bfloat16>(notice, job) : post_bias<half>(notice, job);
    }

    // A panel that is left out, or that has rows of the next expert, makes sums that are dropped.
    FL_DEVICE void load(Feeder &feeder, const Job &job) const {
        const auto cols = tabulate<B_PANELS>([&](int i) { return Tiles::col_of(p, job.col, i * PANEL); });
        int b_panels = 0;
        UNROLLED (i, B_PANELS) b_panels += cols[i] < (int)p.n;
#pragma unroll 1
        for (int t = 0; t < 2; t++) {
            const fl_grouped_term term = p.terms[t];
            const int a_panels = term.a.by_token ? 0 : steps_over(job.end - job.first);
#pragma unroll 1
            for (int k = 0; k < (int)term.k; k += PANEL)
                feeder.load(a_panels + b_panels, [&](Stage &stage, Barrier &landed) {
                    UNROLLED (i, B_PANELS)
                        if (const int2 at = stored_place(term, k, cols[i]); cols[i] < (int)p.n)
                            load_box(&stage.b[i], maps[t].b, {0, job.expert, at.x}, at.y, landed);
                    UNROLLED (i, A_PANELS)
                        if (i < a_panels)
                            load_box(&stage.a[i], maps[t].a, {0, 0, job.first + i * PANEL}, k, landed);
                });
        }
    }

    FL_DEVICE void copy(Feeder &feeder, const Job &job, const Notice &notice) const {
        const int rows = job.end - job.first;
        const auto tokens_from = [&](int row) {
            return Sources(row, rows, tokens.of(notice.pairs[row + Sources::row_to_find()]));
        };
        const Sources panels[] = {tokens_from(0), tokens_from(PANEL)};
#pragma unroll 1
        for (int t = 0; t < 2; t++) {
            const fl_grouped_term term = p.terms[t];
#pragma unroll 1
            for (int k = 0; k < (int)term.k; k += PANEL)
                feeder.copy([&](Stage &stage) {
                    UNROLLED (i, A_PANELS)
                        if (term.a.by_token && i * PANEL < rows)
                            panels[i].copy<1>(&stage.a[i], term.a.matrix, k, (int)term.k,
                                              (i + 1) * PANEL <= rows);
                });
        }
    }

    template <typename T>
    FL_DEVICE Target multiply(Consumer<T, Matmul> &consumer, const Job &job, const Notice &notice) const {
        const int row = job.first + own_consumer() * PANEL;
        if (row >= job.end)
            return consumer.skip(steps_over(p.terms[0].k) + steps_over(p.terms[1].k)), Target{};

#pragma unroll 1
        for (int t = 0; t < 2 && p.terms[t].k; t++) {
            const int steps = steps_over(p.terms[t].k);
            const bool has_copies = p.terms[t].a.by_token;
            if (p.terms[t].b_transposed)
                consumer.template multiply<ALONG_ROWS, ALONG_ROWS>(steps, has_copies, t > 0, is_narrow(job));
            else
                consumer.template multiply<ALONG_ROWS, DOWN_COLUMNS>(steps, has_copies, t > 0,
                                                                     is_narrow(job));
        }
        Sums &sums = consumer.sums;
        if (p.bias.data)
            UNROLLED (c, sums.OWN_COLS)
                UNROLLED (r, sums.OWN_ROWS) sums(r, c) += notice.bias[sums.col_of(c)];
        return {row + 16 * (warp_index() % 4), job.end, job.col};
    }

    // Of a piece: its sums, and then each turn of its gate.
    FL_DEVICE unsigned parts() const { return p.activated.data ? 1 + Piece<half>::TURNS : 1; }

    template <typename T>
    FL_DEVICE void store(const Piece<T> &piece, int part) const {
        if (part > 0) return store_gate(piece, part - 1);
        if (p.c.data)
            piece.store(p.c, (int)p.n, [&](int col) { return Tiles::col_of(p, piece.target.col, col); });
    }

    template <typename T>
    FL_DEVICE void store_gate(const Piece<T> &piece, int turn) const {
        const int chunk = piece.own_chunk(), row = piece.target.row + piece.row_in(turn);
        const bool interleaved = p.gate.interleaved;
        Pack<T, WIDE> sides[2];
        UNROLLED (i, 2)
            sides[i] = piece.pack(interleaved ? chunk / 4 : i, turn, interleaved ? chunk % 4 * 2 + i : chunk);
        with_formula<T>(p.gate, [&](auto formula) {
            GateInputs<WIDE> x = {{unpack(sides[0]), unpack(sides[1])}};
            sides[0] = pack<T>(formula(x));
        });
        const int own = interleaved ? chunk / 4 * 8 + piece.panel * 4 + chunk % 4 : piece.panel * 8 + chunk;
        const int result = piece.target.col / 2 + own * WIDE;
        store_if(row < piece.target.end && result < (int)p.n / 2, &pack_at<T, WIDE>(p.activated, row, result),
                 sides[0]);
    }
};

} // namespace
} // namespace grouped

bool can_run(const fl_grouped_matmul_problem &p) {
    for (const fl_grouped_term &term : p.terms)
        if (term.k && (term.packed.codes || term.b.stride <= 0 || !grouped::can_read(term.a))) return false;
    return p.terms[0].k && grouped::has_jobs(p);
}

fl_status grouped_matmul(const fl_call *call, const fl_grouped_matmul_problem &p, unsigned *jobs_taken) {
    using namespace grouped;
    Matmul work = {p, Tokens(p.plan), {}};
    for (int t = 0; t < 2 && p.terms[t].k; t++) {
        const fl_grouped_term &term = p.terms[t];
        const StoredWeights b(term, p.n, 0);
        const fl_heads stack = {term.b.data, 0, term.b.stride, b.rows * term.b.stride, term.b.dtype};
        FL_TRY(map_routed(call, p.plan, term.a, term.k, &work.maps[t].a));
        FL_TRY(map_heads(call, stack, {1, b.rows, p.plan.experts, b.cols}, PANEL, &work.maps[t].b));
    }
    return run(call, work, p.c.dtype, jobs_taken);
}

} // namespace fl::sm90
