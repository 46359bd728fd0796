/* A mixture of experts. The rows are sorted by the experts that they chose, so each of those is read once and no other
 * is. A row then adds up its experts' outputs from its first choice to its last, whatever else is in the pass. */
#pragma once

#include "elementwise.h"
#include "linear.h"

struct choice {
    int expert;
    int place; /* among all the pass's choices, sorted by expert */
    float weight;
};

struct mixture {
    const struct op *op;
    const struct pass *pass;
    struct choice *choices; /* [rows, chosen] */
    float *outputs;         /* [places, outputs] */
    const int *ends;        /* of each expert's places */
    char *scratch;          /* for a product's inputs */
};

/* The largest of the keys that are open, which it then closes. Ties take the lowest index. */
static int take_largest(const float *keys, char *open, int count) {
    int best = -1;
    for (int i = 0; i < count; i++)
        if (open[i] && (best < 0 || keys[i] > keys[best])) best = i;
    open[best] = 0;
    return best;
}

/* Leaves open the experts of the groups whose two best add up to the most. */
static void open_best_groups(const struct op *op, const float *keys, char *open) {
    const int size = op->experts / op->groups;
    float totals[op->groups];
    char open_groups[op->groups];
    for (int group = 0; group < op->groups; group++) {
        const float *own = keys + group * size;
        totals[group] = own[take_largest(own, open + group * size, size)];
        totals[group] += own[take_largest(own, open + group * size, size)];
        open_groups[group] = 1;
    }
    memset(open, 0, op->experts);
    for (int i = 0; i < op->kept_groups; i++) memset(open + take_largest(totals, open_groups, op->groups) * size, 1, size);
}

static void route(const struct op *op, const float *logits, struct choice *choices) {
    float scores[round_up(op->experts, LANES)], keys[op->experts], largest = logits[0], all = 0, chosen = 0;
    char open[op->experts];
    for (int i = 1; i < op->experts; i++) largest = logits[i] > largest ? logits[i] : largest;
    for (int i = 0; i < op->experts; i += LANES) {
        floats values = load_some(logits + i, op->experts - i);
        store(scores + i, op->sigmoid ? sigmoid(values) : exponential(values - largest));
    }
    for (int i = 0; i < op->experts; i++) all += scores[i];
    for (int i = 0; i < op->experts; i++) {
        if (!op->sigmoid) scores[i] /= all;
        keys[i] = op->bias ? scores[i] + op->bias[i] : logits[i];
        open[i] = 1;
    }
    if (op->kept_groups < op->groups) open_best_groups(op, keys, open);
    for (int i = 0; i < op->chosen; i++) chosen += scores[choices[i].expert = take_largest(keys, open, op->experts)];
    for (int i = 0; i < op->chosen; i++)
        choices[i].weight = scores[choices[i].expert] / (op->normalize ? chosen + 1e-20f : 1) * op->scale;
    if (op->expert_scales)
        for (int i = 0; i < op->chosen; i++) choices[i].weight *= op->expert_scales[choices[i].expert];
}

static void route_task(const void *context, int row, int worker) {
    const struct mixture *mixture = context;
    const struct op *op = mixture->op;
    route(op, mixture->pass->buffers[op->other] + (size_t)row * op->experts, mixture->choices + (size_t)row * op->chosen);
}

static void combine_task(const void *context, int row, int worker) {
    const struct mixture *mixture = context;
    const struct op *op = mixture->op;
    const struct choice *choices = mixture->choices + (size_t)row * op->chosen;
    float *result = mixture->pass->buffers[op->result] + (size_t)row * op->outputs;
    memset(result, 0, op->outputs * sizeof(float));
    for (const struct choice *choice = choices; choice < choices + op->chosen; choice++) {
        const float *output = mixture->outputs + (size_t)choice->place * op->outputs;
        for (int i = 0; i < op->outputs; i++) result[i] += output[i] * choice->weight;
    }
}

/* Gives each choice its place and each place its row. Expert i has the places from ends[i - 1] to ends[i]. */
static void sort_choices(const struct op *op, struct choice *choices, int places, int *rows, int *ends) {
    memset(ends, 0, op->experts * sizeof *ends);
    for (int i = 0; i < places; i++) ends[choices[i].expert]++;
    for (int i = 0, first = 0; i < op->experts; i++) {
        int count = ends[i];
        ends[i] = first;
        first += count;
    }
    for (int i = 0; i < places; i++) rows[choices[i].place = ends[choices[i].expert]++] = i / op->chosen;
}

static int expert_bands(const struct op *op, const int *ends, enum expert_part part, struct band *bands) {
    const struct expert *experts = op->weights;
    int count = 0;
    for (int i = 0, first = 0; i < op->experts; first = ends[i++]) {
        const struct matrix own = experts[i].parts[part];
        count += cut_bands(bands + count, (struct band){own.weights, own.bias, first, ends[i] - first}, 0);
    }
    return count;
}

/* The offset of `bytes` more at the end of a scratch area. */
static size_t extend(size_t *size, size_t bytes) {
    size_t offset = *size;
    *size += (bytes + LINE - 1) / LINE * LINE;
    return offset;
}

/* The product with one part of each expert. */
static struct op part_op(const struct op *op, enum expert_part part) {
    const struct expert *first = op->weights;
    struct op own = *op;
    if (part == DOWN) own.inputs = op->inner;
    else own.outputs = op->inner;
    if (part != GATE_UP) own.format = part == UP ? op->up_format : op->down_format;
    if (part == DOWN || first->parts[UP].weights) own.gated = UNGATED;
    return own;
}

/* Multiplies each place by one part of its expert. `rows` has each place's row in `source`, unless they are in order. */
static void multiply_part(const struct mixture *mixture, enum expert_part part, const float *source, const int *rows,
                          float *result) {
    const struct op op = part_op(mixture->op, part);
    const int places = mixture->pass->rows * op.chosen;
    struct band bands[op.experts + places / BAND];
    struct product product = {&op, places, expert_bands(&op, mixture->ends, part, bands), bands, source, rows, .result = result};
    multiply(mixture->pass->pool, &product, mixture->scratch);
}

/* Replaces gates that were multiplied apart from their other halves by the activation of both. Without a gate, that
 * is the square of a ReLU. */
static void join_halves(const struct mixture *mixture, float *gates, float *ups) {
    const struct op *op = mixture->op;
    const struct op join = {GATE, .source = 1, .result = 0, .other = 0, op->inner, op->inner,
                            .gated = op->gated ? op->gated : RELU, .alpha = op->alpha, .limit = op->limit, .width = op->inner};
    float *const buffers[] = {gates, ups};
    run_elementwise(&join, &(struct pass){mixture->pass->pool, mixture->pass->rows * op->chosen, buffers});
}

static int run_experts(const struct op *op, const struct pass *pass) {
    const int places = pass->rows * op->chosen;
    const int apart = ((const struct expert *)op->weights)->parts[UP].weights != NULL;
    size_t for_inputs = 0, size = 0;
    for (int part = 0; part < EXPERT_PARTS; part++) {
        const struct op own = part_op(op, part);
        const size_t bytes = product_scratch_bytes(&own, places);
        if (bytes > for_inputs) for_inputs = bytes;
    }
    extend(&size, for_inputs);
    const size_t choices = extend(&size, places * sizeof(struct choice)), rows_at = extend(&size, places * sizeof(int));
    const size_t hidden_bytes = (size_t)places * op->inner * sizeof(float);
    const size_t hidden_at = extend(&size, hidden_bytes), ups_at = extend(&size, apart * hidden_bytes);
    const size_t outputs = extend(&size, (size_t)places * op->outputs * sizeof(float));
    char *scratch = pool_scratch(pass->pool, size);
    if (!scratch) return -1;

    int ends[op->experts], *rows = (int *)(scratch + rows_at);
    float *hidden = (float *)(scratch + hidden_at), *ups = (float *)(scratch + ups_at);
    const struct mixture mixture = {op, pass, (struct choice *)(scratch + choices), (float *)(scratch + outputs), ends, scratch};
    pool_run(pass->pool, pass->rows, route_task, &mixture);
    sort_choices(op, mixture.choices, places, rows, ends);

    multiply_part(&mixture, GATE_UP, pass->buffers[op->source], rows, hidden);
    if (apart) {
        multiply_part(&mixture, UP, pass->buffers[op->source], rows, ups);
        join_halves(&mixture, hidden, ups);
    } else if (!op->gated) {
        join_halves(&mixture, hidden, hidden);
    }
    multiply_part(&mixture, DOWN, hidden, NULL, mixture.outputs);
    pool_run(pass->pool, pass->rows, combine_task, &mixture);
    return 0;
}
