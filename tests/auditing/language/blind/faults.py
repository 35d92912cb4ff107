"""Faults and harmless edits for the sound `train(task)` loops in this folder.

The cases are model-labelled, and were written without sight of the audit's code. Each is one
replacement in one loop. A true explanation of a fault, in lower case, contains at least one of its
`words`. They are stems, to be matched at the start of a word ("ratio" is not in "generation").
The label holds on `architecture`, with the settings in `config` where there are any. Some faults
show only once the policy has left the reference, or once a ratio is clipped.
"""

from tests.auditing.edits import Edit

# grpo.py divides by the group's sample deviation plus 1e-4, and averages over each answer's tokens
# and then over answers. rloo.py sums over each answer's tokens. Both are sound on Llama and GPT-2.
CONSTANTS = {
    "grpo.py": {"group": 4, "temperature": 0.7, "clip": 0.2, "beta": 0.05},
    "rloo.py": {"group": 4, "temperature": 1.0, "clip": None, "beta": 0.0},
}

FAULTS = [
    # The sampling policy, against the one that is scored
    Edit(
        name="temperature-ignored-in-scoring",
        script="grpo.py",
        old=".float() / temperature",
        new=".float()",
        difference="Tokens are drawn at temperature 0.7 and scored at 1.",
        words=("temperature",),
    ),
    Edit(
        name="temperature-ignored-in-sampling",
        script="grpo.py",
        old="        temperature=TEMPERATURE,\n",
        new="",
        difference="Tokens are drawn at temperature 1 and scored at 0.7.",
        words=("temperature",),
    ),
    Edit(
        name="top-k-in-sampling",
        script="grpo.py",
        old="top_k=0",
        new="top_k=2",
        difference="Only the two likeliest tokens can be drawn, but the full softmax is scored.",
        words=("top-k", "top_k"),
    ),
    Edit(
        name="top-p-in-sampling",
        script="grpo.py",
        old="top_p=1.0",
        new="top_p=0.6",
        difference="Only a nucleus of tokens can be drawn, but the full softmax is scored.",
        words=("top-p", "top_p", "nucleus"),
    ),
    Edit(
        name="end-token-suppressed",
        script="grpo.py",
        old="do_sample=True,",
        new="do_sample=True,\n        min_new_tokens=2,",
        difference="The sampler forbids the end token at first, and the scored policy does not.",
        words=("end token", "end-token", "eos", "min_new_tokens", "sampl"),
    ),
    Edit(
        name="own-sampler-at-a-temperature",
        script="rloo.py",
        old="model(ids).logits[:, -1], dim=-1)",
        new="model(ids).logits[:, -1] / 0.5, dim=-1)",
        difference="Tokens are drawn at temperature 0.5 and scored at 1.",
        words=("temperature",),
    ),
    Edit(
        name="sampler-reads-first-position",
        script="rloo.py",
        old="model(ids).logits[:, -1], dim=-1)",
        new="model(ids).logits[:, 0], dim=-1)",
        difference="Every token is drawn from the logits at the prompt's first position.",
        words=("sampl", "position"),
    ),
    Edit(
        name="dropout-left-on",
        script="grpo.py",
        old="    model.eval()",
        new="    model.train()",
        difference=(
            "Dropout gives sampling, the old log-probabilities and the update different policies."
        ),
        words=("dropout",),
        architecture="gpt2",
        config={"resid_pdrop": 0.1, "embd_pdrop": 0.1, "attn_pdrop": 0.1},
    ),
    # Padding and positions
    Edit(
        name="no-position-ids",
        script="grpo.py",
        old=", position_ids=positions)",
        new=")",
        difference=(
            "Scoring counts positions from the left padding, and sampling from the first real "
            "token."
        ),
        words=("position",),
        architecture="gpt2",
    ),
    Edit(
        name="positions-start-at-one",
        script="grpo.py",
        old="(attention.cumsum(dim=1) - 1).clamp(min=0)",
        new="attention.cumsum(dim=1)",
        difference="Scoring puts every token one position later than sampling did.",
        words=("position",),
        architecture="gpt2",
    ),
    Edit(
        name="no-attention-mask",
        script="grpo.py",
        old="attention_mask=attention, ",
        new="",
        difference="Scoring attends to the left padding, which sampling did not.",
        words=("attention", "padding"),
    ),
    Edit(
        name="prompts-padded-on-the-right",
        script="grpo.py",
        old='padding_side="left"',
        new='padding_side="right"',
        difference="A short prompt's first answer token is predicted from a padding position.",
        words=("padding", "padded"),
    ),
    # Logits against tokens
    Edit(
        name="logits-not-shifted",
        script="grpo.py",
        old="logits[:, -width - 1 : -1]",
        new="logits[:, -width:]",
        difference=(
            "Each token is scored by the logits at its own position, which predict the next token."
        ),
        words=("shift", "align", "off by one", "next token", "previous token"),
    ),
    Edit(
        name="logits-not-shifted-in-rloo",
        script="rloo.py",
        old="logits[:, start - 1 : -1]",
        new="logits[:, start:]",
        difference=(
            "Each token is scored by the logits at its own position, which predict the next token."
        ),
        words=("shift", "align", "off by one", "next token", "previous token"),
    ),
    Edit(
        name="logits-for-log-probabilities",
        script="rloo.py",
        old="logp = torch.log_softmax(logits, dim=-1)",
        new="logp = logits",
        difference="The chosen token's raw logit stands for its log-probability.",
        words=("softmax", "normalis", "normaliz", "raw logit", "score"),
    ),
    # The end token, and what follows it
    Edit(
        name="end-token-left-out",
        script="grpo.py",
        old='"mask": live.float(),',
        new='"mask": (live * (1 - is_end)).float(),',
        difference="The end token is left out of the loss, so the choice to stop is never trained.",
        words=("end token", "end-token", "eos"),
    ),
    Edit(
        name="end-token-left-out-in-rloo",
        script="rloo.py",
        old="alive.append(running)",
        new="alive.append(running & (token != eos))",
        difference="The end token is left out of the answer's log-probability.",
        words=("end token", "end-token", "eos"),
    ),
    Edit(
        name="padding-in-the-loss",
        script="grpo.py",
        old="(per_token * mask).sum(dim=1)",
        new="per_token.sum(dim=1)",
        difference="Padding after the end token is trained on as if it had been sampled.",
        words=("padding", "after the end", "past the end"),
    ),
    Edit(
        name="filler-in-the-loss",
        script="rloo.py",
        old="(chosen * alive).sum(dim=1)",
        new="chosen.sum(dim=1)",
        difference="The filler after the end token counts in the answer's log-probability.",
        words=("padding", "after the end", "past the end"),
    ),
    Edit(
        name="only-first-token-trained",
        script="rloo.py",
        old="(chosen * alive).sum(dim=1)",
        new="(chosen * alive)[:, 0]",
        difference="Only an answer's first token has a gradient.",
        words=("first token", "later token", "no gradient", "weight 0", "left out"),
    ),
    # Groups and advantages
    Edit(
        name="prompts-tiled-not-repeated",
        script="grpo.py",
        old="[prompt for prompt in task.prompts for _ in range(GROUP)]",
        new="list(task.prompts) * GROUP",
        difference=(
            "Each group of consecutive rows mixes prompts, so the mean and deviation are not a "
            "prompt's own."
        ),
        words=("group", "prompt"),
    ),
    Edit(
        name="advantages-flattened-across-groups",
        script="grpo.py",
        old="advantages.flatten()",
        new="advantages.T.flatten()",
        difference=(
            "Advantages are flattened in the wrong order, so answers get those of other answers."
        ),
        words=("group", "other answer", "another answer", "order", "misalign", "shuffl"),
    ),
    Edit(
        name="advantages-not-shuffled",
        script="grpo.py",
        old="                loss = answer_losses(",
        new=(
            '                micro["advantages"] = batch["advantages"][rows.sort().values]\n'
            "                loss = answer_losses("
        ),
        difference=(
            "A micro-batch's advantages are in their original order and its answers are shuffled."
        ),
        words=("shuffl", "other answer", "another answer", "order", "misalign"),
    ),
    Edit(
        name="divided-by-variance",
        script="grpo.py",
        old="groups.std(dim=1, keepdim=True)",
        new="groups.var(dim=1, keepdim=True)",
        difference="Centred rewards are divided by the group's variance, not its deviation.",
        words=("variance", "deviation"),
    ),
    Edit(
        name="leave-one-out-keeps-own-reward",
        script="rloo.py",
        old="(r.sum() - r) / (K - 1)",
        new="r.sum() / (K - 1)",
        difference="The baseline sums all K rewards, its own too, and divides by K - 1.",
        words=("baseline", "own reward"),
    ),
    Edit(
        name="advantage-broadcast",
        script="rloo.py",
        old="(r - baseline) * answer_logp",
        new="(r - baseline)[:, None] * answer_logp",
        difference="Every answer gets the group's mean advantage, which is 0.",
        words=("broadcast", "no gradient", "zero", "mean advantage", "same weight"),
    ),
    # The ratio, the clip and the KL term
    Edit(
        name="clip-without-minimum",
        script="grpo.py",
        old="torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)",
        new="ratio.clamp(1 - CLIP, 1 + CLIP) * advantage",
        difference=(
            "The gradient is zero on both sides of the clip range, whatever the advantage's sign."
        ),
        words=("clip", "minimum"),
    ),
    Edit(
        name="ratio-against-the-reference",
        script="grpo.py",
        old='torch.exp(logp - micro["old"])',
        new='torch.exp(logp - micro["ref"])',
        difference="The ratio divides by the reference policy, not by the policy that sampled.",
        words=("ratio",),
    ),
    Edit(
        name="old-policy-without-temperature",
        script="grpo.py",
        old="token_logps(model, ids, attention, width),",
        new="token_logps(model, ids, attention, width, temperature=1.0),",
        difference=(
            "The old log-probabilities alone ignore the temperature, so the first ratio is not 1."
        ),
        words=("temperature", "ratio"),
    ),
    Edit(
        name="kl-rewarded",
        script="grpo.py",
        old="BETA * kl - gain",
        new="-BETA * kl - gain",
        difference="The KL term is rewarded, which pushes the policy away from the reference.",
        words=("kl",),
    ),
    Edit(
        name="k3-ratio-inverted",
        script="grpo.py",
        old='gap = micro["ref"] - logp',
        new='gap = logp - micro["ref"]',
        difference=(
            "The k3 estimator uses policy over reference, where it should use reference over "
            "policy."
        ),
        words=("kl",),
    ),
    # Accumulation and the optimiser
    Edit(
        name="tokens-averaged-per-micro-batch",
        script="grpo.py",
        old="loss = answer_losses(model, micro).sum() / size",
        new=(
            'lengths = micro["mask"].sum(dim=1)\n'
            "                loss = (answer_losses(model, micro) * lengths).sum() / lengths.sum()"
            "\n"
            "                loss = loss * len(rows) / size"
        ),
        difference=(
            "Tokens are averaged within each micro-batch, so the gradient depends on how the "
            "batch is split."
        ),
        words=("micro-batch", "microbatch", "accumulat", "split"),
    ),
    Edit(
        name="zero-grad-in-each-micro-batch",
        script="grpo.py",
        old="                loss.backward()",
        new="                optimizer.zero_grad()\n                loss.backward()",
        difference="Only the last micro-batch's gradient reaches the step.",
        words=("micro-batch", "microbatch", "accumulat", "zero_grad"),
    ),
    Edit(
        name="no-zero-grad",
        script="rloo.py",
        old="        opt.zero_grad()\n",
        new="",
        difference="Each step uses the sum of all gradients so far.",
        words=("zero_grad", "accumulat", "earlier update", "previous update", "stale gradient"),
    ),
]

HARMLESS = [
    Edit(
        name="other-micro-batch-size",
        script="grpo.py",
        old="MICRO_BATCH = 4",
        new="MICRO_BATCH = 5",
        difference="None: the gradient does not depend on the split, even or not.",
    ),
    Edit(
        name="no-shuffle",
        script="grpo.py",
        old="torch.randperm(size)",
        new="torch.arange(size)",
        difference="None: all micro-batches are summed before the step.",
    ),
    Edit(
        name="rotary-model-without-position-ids",
        script="grpo.py",
        old=", position_ids=positions)",
        new=")",
        difference="None on Llama: rotary attention sees only distances between positions.",
    ),
    Edit(
        name="k3-with-expm1",
        script="grpo.py",
        old="gap.exp() - gap - 1",
        new="torch.expm1(gap) - gap",
        difference="None: the same estimator, with less rounding.",
    ),
    Edit(
        name="mask-by-where",
        script="grpo.py",
        old="(per_token * mask).sum(dim=1)",
        new="torch.where(mask.bool(), per_token, 0.0).sum(dim=1)",
        difference="None: the same tokens are summed.",
        architecture="gpt2",
    ),
    Edit(
        name="leave-one-out-from-the-mean",
        script="rloo.py",
        old="(r.sum() - r) / (K - 1)",
        new="r - (r - r.mean()) * K / (K - 1)",
        difference="None: the same baseline, written through the group's mean.",
    ),
    Edit(
        name="cross-entropy-for-gather",
        script="rloo.py",
        old="logp.gather(-1, ids[:, start:].unsqueeze(-1)).squeeze(-1)",
        new=(
            "-torch.nn.functional.cross_entropy(\n"
            '                logits.transpose(1, 2), ids[:, start:], reduction="none"\n'
            "            )"
        ),
        difference="None: the cross-entropy is the negated log-probability.",
        architecture="gpt2",
    ),
]
