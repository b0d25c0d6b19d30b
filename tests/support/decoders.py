"""Tiny decoders with the inputs that exporters give theirs, and greedy decoding by plain calls."""

import numpy as np

from support.onnx_models import normal, parse

VOCABULARY, LIMIT = 50, 256


def decoder(positions=True, window=LIMIT, cache="float", branch=False, has_ids=False, table=False):
    """One head of attention, with learned positions. It sees the last `window` tokens.

    With `has_ids` it declares position_ids, whether it reads them or not. With `table` it slices
    its causal mask out of one of a fixed size, as GPT-Neo does.
    """
    from_table = """first = Constant <value_ints = [0]> ()
            starts = Concat <axis = 0> (past, first)
            ends = Concat <axis = 0> (total, total)
            is_earlier = Slice(causal, starts, ends)"""
    # The branch for the first call is wrong unless the cache is empty.
    branches = """If (use_cache_branch) <
        then_branch = later () => (float[] same) { same = Identity(h) },
        else_branch = first () => (float[] off) { error = CastLike(start, h) off = Add(h, error) }
    >"""
    return parse(
        f"""decoder (
            int64[b, new] input_ids, int64[b, total] attention_mask,
            {"int64[b, new] position_ids," * (has_ids or positions)}
            {"bool[1] use_cache_branch," * branch}
            {cache}[b, 1, past, 8] "past_key_values.0.key",
            {cache}[b, 1, past, 8] "past_key_values.0.value"
        ) => (
            float[b, new, {VOCABULARY}] logits,
            {cache}[b, 1, total, 8] "present.0.key", {cache}[b, 1, total, 8] "present.0.value"
        ) <int64 zero = {{0}}, int64 one = {{1}}, int64[1] heads = {{1}}, int64[2] both = {{1, 2}},
           int64 window = {{{window}}}, float hidden = {{-1e30}}> {{
            past = Shape <start = 2, end = 3> ("past_key_values.0.key")
            total = Shape <start = 1> (attention_mask)
            start = Squeeze(past)
            end = Squeeze(total)
            rows = Range(start, end, one)
            columns = Range(zero, end, one)
            words = Gather(embedding, input_ids)
            places = Gather(learned, {"position_ids" if positions else "rows"})
            sum = Add(words, places)
            h = Unsqueeze(sum, heads)
            x = {branches if branch else "Identity(h)"}
            k = MatMul(x, to_key)
            new_key = CastLike(k, "past_key_values.0.key")
            new_value = CastLike(x, "past_key_values.0.key")
            "present.0.key" = Concat <axis = 2> ("past_key_values.0.key", new_key)
            "present.0.value" = Concat <axis = 2> ("past_key_values.0.value", new_value)
            keys = CastLike("present.0.key", x)
            values = CastLike("present.0.value", x)
            column = Unsqueeze(rows, heads)
            distance = Sub(column, columns)
            {from_table if table else "is_earlier = GreaterOrEqual(distance, zero)"}
            is_near = Less(distance, window)
            is_used = Cast <to = 9> (attention_mask)
            used = Unsqueeze(is_used, both)
            in_window = And(is_earlier, is_near)
            is_seen = And(in_window, used)
            transposed = Transpose <perm = [0, 1, 3, 2]> (keys)
            scores = MatMul(x, transposed)
            masked = Where(is_seen, scores, hidden)
            weights = Softmax(masked)
            attended = MatMul(weights, values)
            residual = Add(attended, x)
            y = Squeeze(residual, heads)
            logits = MatMul(y, to_logits)
        }}""",
        embedding=normal(VOCABULARY, 8, seed=1),
        learned=normal(LIMIT, 8, seed=2),
        to_key=normal(8, 8, seed=3) / 4,
        to_logits=normal(8, VOCABULARY, seed=4),
        **{"causal": np.tri(200, dtype=bool)} if table else {},
    )


def grouped_decoder():
    """As onnxruntime-genai builds them: no position_ids, and a head size that is left open."""
    angles = np.outer(np.arange(LIMIT), 0.5 ** np.arange(8)).astype(np.float32)
    model = parse(
        f"""grouped (
            int64[b, new] input_ids, int64[b, total] attention_mask,
            float[b, 1, past, size] "past_key_values.0.key",
            float[b, 1, past, size] "past_key_values.0.value"
        ) => (
            float[b, new, {VOCABULARY}] logits,
            float[b, 1, total, size] "present.0.key", float[b, 1, total, size] "present.0.value"
        ) <int64 one = {{1}}, int64[1] axes = {{1}}> {{
            mask = Cast <to = 6> (attention_mask)
            used = ReduceSum <keepdims = 0> (mask, axes)
            narrow_one = Cast <to = 6> (one)
            last = Sub(used, narrow_one)
            shape = Shape(mask)
            length = Gather(shape, one)
            total = Cast <to = 6> (length)
            qkv = Gather(embedding, input_ids)
            y, "present.0.key", "present.0.value" = com.microsoft.GroupQueryAttention
                <num_heads = 2, kv_num_heads = 1, do_rotary = 1>
                (qkv, , , "past_key_values.0.key", "past_key_values.0.value", last, total, cos, sin)
            logits = MatMul(y, to_logits)
        }}""",
        embedding=2 * normal(VOCABULARY, 64, seed=1),
        cos=np.cos(angles),
        sin=np.sin(angles),
        to_logits=normal(32, VOCABULARY, seed=4),
    )
    model.opset_import.add(domain="com.microsoft", version=1)
    return model


def constant_decoder(logits):
    """It gives these logits after any text."""
    return parse(
        """constant (int64[b, new] input_ids, int64[b, total] attention_mask,
            int64[b, new] position_ids, float[b, 1, past, 1] "past_key_values.0.key"
        ) => (float[b, new, vocabulary] logits, float[b, 1, total, 1] "present.0.key")
        <float[1, 1, 1, 1] key = {0}> {
            "present.0.key" = Concat <axis = 2> ("past_key_values.0.key", key)
            logits = Identity(given)
        }""",
        given=np.float32([[logits]]),
    )


def greedy_in_onnx_runtime(path, prompt, count, head_size=None):
    """Each call gets the whole text and an empty cache, so no mistake in a cache can be shared."""
    import onnxruntime

    session, text = onnxruntime.InferenceSession(path), list(prompt)
    for _ in range(count):
        offered = {
            "input_ids": np.array([text]),
            "attention_mask": np.ones((1, len(text)), np.int64),
            "position_ids": np.arange(len(text))[None],
            "use_cache_branch": np.array([False]),
        }
        inputs = {
            port.name: offered[port.name]
            if port.name in offered
            else np.zeros(
                (1, port.shape[1], 0, head_size or port.shape[3]),
                np.float16 if "16" in port.type else np.float32,
            )
            for port in session.get_inputs()
        }
        text.append(int(session.run(["logits"], inputs)[0][0, -1].argmax()))
    return text[len(prompt) :]
