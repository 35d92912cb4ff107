"""Faults and harmless edits for the sound training scripts in this folder.

The cases are model-labelled, and were written without sight of the audit's code. Each is one
replacement in one script. A true explanation of a fault, in lower case, contains at least one of
its `words`. They are stems, to be matched at the start of a word ("ratio" is not in "iteration").
Some faults show only at a termination, at a time limit, in a later update or once a ratio is
clipped.
"""

from tests.auditing.edits import Edit

# `lam` is 1 for full and n-step returns, and `clip` is None where there is no ratio. `value`
# multiplies the squared error (not half of it), reduced over steps as the policy term is.
CONSTANTS = {
    "reinforce.py": {"gamma": 0.98, "lam": 1.0, "clip": None, "entropy": 0.0, "value": 1.0},
    "a2c.py": {"gamma": 0.97, "lam": 1.0, "clip": None, "entropy": 0.02, "value": 0.25},
    "ppo_flat.py": {"gamma": 0.99, "lam": 0.95, "clip": 0.2, "entropy": 0.01, "value": 0.5},
    "ppo_gaussian.py": {"gamma": 0.95, "lam": 0.9, "clip": 0.25, "entropy": 0.005, "value": 1.0},
    "ppo_squashed.py": {"gamma": 0.96, "lam": 0.8, "clip": 0.15, "entropy": 0.0, "value": 1.0},
    "ppo_recurrent.py": {"gamma": 0.985, "lam": 0.92, "clip": 0.1, "entropy": 0.03, "value": 0.4},
}

FAULTS = [
    # The collector
    Edit(
        name="next-observation-stored",
        script="a2c.py",
        old="states.append(tensor(obs))",
        new="states.append(tensor(next_obs))",
        difference=(
            "Each action is scored at the observation that followed it, not the one it was chosen"
            " at."
        ),
        words=("next observation", "next state", "s′", "acted", "acting", "misalign"),
    ),
    Edit(
        name="observation-never-advanced",
        script="a2c.py",
        old="        obs = next_obs\n",
        new="",
        difference=(
            "The network keeps acting on the first observation, whatever the environment returns."
        ),
        words=("observation", "stale"),
    ),
    Edit(
        name="next-observation-in-buffer",
        script="ppo_flat.py",
        old="obs_buf[t] = obs\n",
        new="obs_buf[t] = next_obs\n",
        difference=(
            "The update scores each action, and fits each value, at the following observation."
        ),
        words=("next observation", "next state", "s′", "acted", "acting", "misalign"),
    ),
    Edit(
        name="rewards-one-step-late",
        script="ppo_flat.py",
        old="rew_buf[t] = torch.tensor(reward)",
        new="rew_buf[(t + 1) % T] = torch.tensor(reward)",
        difference="Each reward is credited to the step after the one that earned it.",
        words=("reward", "r0", "r1"),
    ),
    Edit(
        name="reset-steps-trained-on",
        script="ppo_flat.py",
        old="rows = np.flatnonzero(real_buf.reshape(-1).numpy())",
        new="rows = np.arange(T * N)",
        difference=(
            "The step that only resets an environment, whose action is ignored, is trained on."
        ),
        words=("reset", "ignored"),
    ),
    Edit(
        name="memory-never-cleared",
        script="ppo_gaussian.py",
        old="        self.rows.clear()\n",
        new="",
        difference=(
            "Every update also trains on all earlier rollouts, with their old actions and "
            "densities."
        ),
        words=("earlier", "stale", "previous", "old rollout", "reuse", "off-policy"),
    ),
    Edit(
        name="final-reward-dropped",
        script="reinforce.py",
        old="rewards.append(float(reward))",
        new="rewards.append(0.0 if terminated else float(reward))",
        difference="The reward of a terminating step is replaced by 0.",
        words=("reward", "r0", "r1"),
    ),
    # The ends of episodes
    Edit(
        name="tail-after-termination",
        script="reinforce.py",
        old="if not terminated:",
        new="if terminated or truncated:",
        difference="A terminated episode is bootstrapped from the value of its terminal state.",
        words=("terminat", "terminal"),
    ),
    Edit(
        name="bootstrap-from-reset-observation",
        script="a2c.py",
        old='tensor(info["final_obs"][i])',
        new="tensor(next_obs[i])",
        difference=(
            "A time limit is bootstrapped from the next episode's first observation, not the "
            "final one."
        ),
        words=("next episode", "other episode", "other-episode", "final observation", "reset"),
    ),
    Edit(
        name="time-limit-bootstrap-undiscounted",
        script="a2c.py",
        old='reward[i] += cfg["gamma"] * final_value',
        new="reward[i] += final_value",
        difference="At a time limit the final value has weight 1, and should have weight gamma.",
        words=("time limit", "time-limit", "truncat"),
    ),
    Edit(
        name="return-runs-through-time-limit",
        script="a2c.py",
        old="tensor(~(terminated | truncated))",
        new="tensor(~terminated)",
        difference=(
            "At a time limit the return takes the next episode's rewards as well as the final "
            "value."
        ),
        words=("next episode", "other episode", "other-episode", "leak"),
    ),
    Edit(
        name="done-mask-one-step-late",
        script="a2c.py",
        old="masks[t] * R",
        new="masks[max(t - 1, 0)] * R",
        difference=(
            "The return is cut one step after an episode's end, so it takes the next episode's "
            "first reward."
        ),
        words=("next episode", "other episode", "other-episode", "leak", "off by one", "shift"),
    ),
    Edit(
        name="no-bootstrap-at-rollout-edge",
        script="a2c.py",
        old="_, R = net(tensor(obs))",
        new='R = torch.zeros(cfg["workers"])',
        difference="The rollout's last step is treated as terminal, though its episode goes on.",
        words=("rollout", "edge", "bootstrap"),
    ),
    Edit(
        name="time-limit-as-termination",
        script="ppo_flat.py",
        old="term_buf[t] = torch.tensor(terminated)",
        new="term_buf[t] = torch.tensor(terminated | truncated)",
        difference="A time limit takes none of V(s'), and should take gamma of it.",
        words=("time limit", "time-limit", "truncat"),
    ),
    Edit(
        name="stale-value-at-rollout-edge",
        script="ppo_flat.py",
        old="val_buf[T] = critic(obs).squeeze(-1)",
        new="val_buf[T] = val_buf[T - 1]",
        difference=(
            "The rollout's last step bootstraps from its own value, not from the next state's."
        ),
        words=("rollout", "edge", "bootstrap"),
    ),
    Edit(
        name="trace-never-reset",
        script="ppo_gaussian.py",
        old="decay * (1 - dones[i]) * trace",
        new="decay * trace",
        difference="The GAE trace carries the next episode's TD errors back across every end.",
        words=("next episode", "other episode", "other-episode", "leak", "trace"),
    ),
    Edit(
        name="trace-crosses-time-limit",
        script="ppo_gaussian.py",
        old="(1 - dones[i])",
        new="(1 - terminals[i])",
        difference=(
            "The GAE trace is cut at terminations only, so it crosses time limits into the next "
            "episode."
        ),
        words=("next episode", "other episode", "other-episode", "leak", "trace"),
    ),
    Edit(
        name="ending-flags-swapped",
        script="ppo_squashed.py",
        old="obs, reward, terminated, truncated, _ =",
        new="obs, reward, truncated, terminated, _ =",
        difference="Terminations are bootstrapped and time limits are not.",
        words=("time limit", "time-limit", "truncat", "terminat", "terminal"),
    ),
    Edit(
        name="terminal-value-not-zeroed",
        script="ppo_recurrent.py",
        old="hp.gamma * (1 - term) * next_value",
        new="hp.gamma * next_value",
        difference="A terminating step takes gamma of V(s'), and should take none.",
        words=("terminat", "terminal"),
    ),
    # Advantages
    Edit(
        name="returns-in-reverse-order",
        script="reinforce.py",
        old="returns.insert(0, G)",
        new="returns.append(G)",
        difference="Step t is weighted by the return of the step that is t from the episode's end.",
        words=("revers", "order", "earlier reward", "past reward", "coefficient"),
    ),
    Edit(
        name="reward-discounted-too",
        script="reinforce.py",
        old="G = r + GAMMA * G",
        new="G = GAMMA * (r + G)",
        difference=(
            "A step's own reward has weight gamma and not 1, while the baseline keeps weight 1."
        ),
        words=("γ of r", "gamma of r", "own reward", "coefficient", "discount"),
    ),
    Edit(
        name="returns-whitened-within-episode",
        script="reinforce.py",
        old="advantages = returns - values.detach()",
        new="advantages = (returns - returns.mean()) / (returns.std(correction=0) + 1e-8)",
        difference=(
            "Returns are whitened within each episode, so the baseline depends on the episode's "
            "own actions."
        ),
        words=("within", "per episode", "per-episode", "each episode", "own episode"),
    ),
    Edit(
        name="episode-loss-divided-by-length",
        script="reinforce.py",
        old="-(log_probs * advantages).sum()",
        new="-(log_probs * advantages).mean()",
        difference="Each episode's steps are weighted by one over that episode's length.",
        words=("length", "per episode", "per-episode"),
    ),
    Edit(
        name="td-error-adds-value",
        script="ppo_flat.py",
        old="* val_buf[t + 1] - val_buf[t]",
        new="* val_buf[t + 1] + val_buf[t]",
        difference="The TD error adds V(s) where it should subtract it.",
        words=("v(s", "baseline", "sign"),
    ),
    Edit(
        name="next-value-is-current-value",
        script="ppo_gaussian.py",
        old="next_values = self.critic(next_states).squeeze(1)",
        new="next_values = self.critic(states).squeeze(1)",
        difference="The TD error bootstraps from V(s) in place of V(s').",
        words=("v(s", "bootstrap", "next value", "next state"),
    ),
    Edit(
        name="baseline-is-next-value",
        script="ppo_squashed.py",
        old='target - step["value"]',
        new='target - step["next_value"]',
        difference="The baseline is V(s'), which depends on the action, in place of V(s).",
        words=("v(s", "baseline", "next value"),
    ),
    # Minibatch indexing
    Edit(
        name="advantages-not-shuffled",
        script="ppo_flat.py",
        old="adv = b_adv[mb]",
        new="adv = b_adv[rows[: len(mb)]]",
        difference="A shuffled minibatch is given the advantages of the rollout's first rows.",
        words=(
            "another step",
            "other step",
            "another row",
            "other row",
            "misalign",
            "shuffl",
            "order",
        ),
    ),
    Edit(
        name="advantages-flattened-by-environment",
        script="ppo_flat.py",
        old="b_adv = adv_buf.reshape(-1)",
        new="b_adv = adv_buf.T.reshape(-1)",
        difference=(
            "Advantages are flattened by environment and all else by time, so rows get other "
            "steps' advantages."
        ),
        words=(
            "another step",
            "other step",
            "another row",
            "other row",
            "misalign",
            "order",
            "transpos",
        ),
    ),
    Edit(
        name="old-log-probabilities-not-shuffled",
        script="ppo_flat.py",
        old="b_logp[mb]",
        new="b_logp[np.sort(mb)]",
        difference="The ratio divides by the old probability of another row of the minibatch.",
        words=("ratio", "old log", "old prob", "old_logp"),
    ),
    Edit(
        name="columns-shuffled-separately",
        script="ppo_squashed.py",
        old="column[index] for key",
        new="column[torch.randperm(len(column))[:MINIBATCH]] for key",
        difference=(
            "Each column is shuffled by itself, so observations, actions and advantages come from"
            " different steps."
        ),
        words=(
            "another step",
            "other step",
            "another row",
            "other row",
            "misalign",
            "shuffl",
            "acted",
        ),
    ),
    # The ratio and the clip
    Edit(
        name="clip-without-minimum",
        script="ppo_flat.py",
        old="-torch.min(ratio * adv, clipped * adv).mean()",
        new="-(clipped * adv).mean()",
        difference=(
            "The gradient is zero on both sides of the clip range, whatever the advantage's sign."
        ),
        words=("clip", "minimum"),
    ),
    Edit(
        name="maximum-of-surrogates",
        script="ppo_gaussian.py",
        old="torch.min(surr1, surr2)",
        new="torch.max(surr1, surr2)",
        difference=(
            "The optimistic surrogate is taken, so the clip acts on the wrong side for each sign."
        ),
        words=("clip", "maximum", "minimum"),
    ),
    Edit(
        name="minimum-of-ratios",
        script="ppo_flat.py",
        old="torch.min(ratio * adv, clipped * adv)",
        new="(torch.min(ratio, clipped) * adv)",
        difference=(
            "With a negative advantage the ratio is clipped from above, and should be clipped "
            "from below."
        ),
        words=("clip", "minimum", "a < 0"),
    ),
    Edit(
        name="ratio-inverted",
        script="ppo_recurrent.py",
        old="(pi.log_prob(batch.action[:, cols]) - batch.logp[:, cols]).exp()",
        new="(batch.logp[:, cols] - pi.log_prob(batch.action[:, cols])).exp()",
        difference=(
            "The ratio is old over new, which reverses the policy gradient and the sides of the "
            "clip."
        ),
        words=("ratio", "sign", "revers", "opposite"),
    ),
    Edit(
        name="ratio-of-log-probabilities",
        script="ppo_flat.py",
        old="(new_logp - b_logp[mb]).exp()",
        new="new_logp / b_logp[mb]",
        difference=(
            "The ratio divides log-probabilities, so each step's weight is divided by its old "
            "log-probability."
        ),
        words=("ratio", "log-prob", "log prob"),
    ),
    Edit(
        name="clip-around-zero",
        script="ppo_gaussian.py",
        old="torch.clamp(ratio, 1 - eps, 1 + eps)",
        new="torch.clamp(ratio, -eps, eps)",
        difference=(
            "The clip range is centred on 0, so steps with a positive advantage have no gradient "
            "at ratio 1."
        ),
        words=("clip", "a > 0", "positive advantage"),
    ),
    Edit(
        name="probability-for-log-probability",
        script="a2c.py",
        old="logp = logp_all.gather(",
        new="logp = logp_all.exp().gather(",
        difference=(
            "The loss uses the action's probability, not its logarithm, so each step is weighted "
            "by it."
        ),
        words=("probabilit", "π(a"),
    ),
    # Signs and the entropy
    Edit(
        name="entropy-penalised",
        script="ppo_flat.py",
        old="pg_loss - args.ent_coef",
        new="pg_loss + args.ent_coef",
        difference="The entropy is penalised, not rewarded.",
        words=("entropy",),
    ),
    Edit(
        name="entropy-without-its-minus",
        script="a2c.py",
        old="entropy = -(logp_all.exp()",
        new="entropy = (logp_all.exp()",
        difference="The hand-written entropy has the wrong sign, so it is penalised.",
        words=("entropy",),
    ),
    Edit(
        name="entropy-of-sampled-action",
        script="a2c.py",
        old="-(logp_all.exp() * logp_all).sum(dim=1).mean()",
        new="-logp.mean()",
        difference=(
            "The bonus differentiates -log p of the sampled action, which shifts each weight and "
            "has mean zero."
        ),
        words=("entropy", "shift", "offset"),
    ),
    Edit(
        name="policy-loss-without-its-minus",
        script="a2c.py",
        old="actor_loss = -(logp",
        new="actor_loss = (logp",
        difference=(
            "The policy term descends the return, while the entropy and the critic keep their "
            "signs."
        ),
        words=("sign", "descend", "opposite", "revers", "negative"),
    ),
    # Broadcasting and axes
    Edit(
        name="advantage-column-broadcast",
        script="a2c.py",
        old="(returns - values).detach()",
        new="(returns - values).detach().unsqueeze(1)",
        difference="A column times a row gives every step the batch's mean advantage.",
        words=("broadcast", "mean advantage", "same weight", "other steps", "other rows"),
    ),
    Edit(
        name="critic-loss-broadcast",
        script="ppo_gaussian.py",
        old="(self.critic(states).squeeze(1) - targets)",
        new="(self.critic(states) - targets)",
        difference="Every value is regressed on the minibatch's mean target, not on its own.",
        words=("broadcast", "critic", "target"),
    ),
    Edit(
        name="log-density-column-broadcast",
        script="ppo_gaussian.py",
        old="dist.log_prob(actions).sum(dim=1)",
        new="dist.log_prob(actions)",
        difference="Each new density is paired with every row's old density and advantage.",
        words=("broadcast", "mean advantage", "same weight", "other steps", "other rows", "ratio"),
    ),
    Edit(
        name="softmax-over-the-batch",
        script="a2c.py",
        old="shifted.exp().sum(dim=-1, keepdim=True)",
        new="shifted.exp().sum(dim=0, keepdim=True)",
        difference="The log-softmax normalises over the batch's rows, not over the actions.",
        words=("softmax", "axis", "other rows", "other steps", "score"),
    ),
    Edit(
        name="density-averaged-over-dimensions",
        script="ppo_squashed.py",
        old='logp = log_density(batch["u"], mean, log_std)',
        new='logp = log_density(batch["u"], mean, log_std) / mean.shape[-1]',
        difference=(
            "The new log-density is a mean over action dimensions and the old one a sum, so the "
            "first ratio is not 1."
        ),
        words=("dimension", "ratio", "density"),
    ),
    # The critic, and what is detached
    Edit(
        name="baseline-not-detached",
        script="reinforce.py",
        old="returns - values.detach()",
        new="returns - values",
        difference="The policy loss sends a gradient into the baseline through the advantage.",
        words=("detach", "critic", "baseline"),
    ),
    Edit(
        name="advantage-not-detached",
        script="a2c.py",
        old="(returns - values).detach()",
        new="returns - values",
        difference=(
            "The policy loss sends a gradient into the value head and the trunk through the "
            "advantage."
        ),
        words=("detach", "critic"),
    ),
    Edit(
        name="critic-fits-advantages",
        script="ppo_flat.py",
        old="ret_buf = adv_buf + val_buf[:T]",
        new="ret_buf = adv_buf.clone()",
        difference="The critic's target is the advantage, without the value added back.",
        words=("critic", "target"),
    ),
    Edit(
        name="targets-from-whitened-advantages",
        script="ppo_gaussian.py",
        old="return advantages, targets",
        new="return advantages, advantages + values",
        difference=(
            "The critic's target is the value plus the whitened advantage, which is no return."
        ),
        words=("critic", "target"),
    ),
    Edit(
        name="critic-fits-rewards",
        script="ppo_squashed.py",
        old='nets.value(batch["obs"]), batch["target"]',
        new='nets.value(batch["obs"]), batch["reward"]',
        difference=(
            "The critic's target is the step's reward alone, though advantages use it as a "
            "discounted value."
        ),
        words=("critic", "target"),
    ),
    Edit(
        name="critic-loss-on-stored-values",
        script="ppo_recurrent.py",
        old="(values - returns[:, cols])",
        new="(batch.value[:, cols] - returns[:, cols])",
        difference="The value loss uses the stored values, so the critic gets no gradient.",
        words=("critic", "value head"),
    ),
    Edit(
        name="deviation-detached",
        script="ppo_squashed.py",
        old='log_density(batch["u"], mean, log_std)',
        new='log_density(batch["u"], mean, log_std.detach())',
        difference="The head for the standard deviation gets no gradient.",
        words=("std", "log_std", "deviation", "scale", "σ"),
    ),
    Edit(
        name="density-without-normaliser",
        script="ppo_squashed.py",
        old="-0.5 * z**2 - log_std - 0.5",
        new="-0.5 * z**2 - 0.5",
        difference=(
            "The Gaussian log-density lacks -log sigma, so the score for the deviation is wrong."
        ),
        words=("std", "log_std", "deviation", "σ", "density"),
    ),
    # The policy that acts, against the one that is scored
    Edit(
        name="greedy-actions",
        script="reinforce.py",
        old="action = dist.sample()",
        new="action = dist.probs.argmax()",
        difference="Actions are the most probable ones, but are scored as samples of the policy.",
        words=("greedy", "argmax", "most probable", "most likely", "sampl"),
    ),
    Edit(
        name="sampled-at-a-temperature",
        script="a2c.py",
        old="torch.multinomial(log_softmax(logits).exp(), 1)",
        new="torch.multinomial(log_softmax(logits / 0.3).exp(), 1)",
        difference="Actions are drawn at temperature 0.3 and scored at temperature 1.",
        words=("temperature", "acted", "acting", "sampled", "behaviour"),
    ),
    Edit(
        name="dropout-in-the-actor",
        script="ppo_flat.py",
        old="actor = mlp(obs_dim, envs.single_action_space.n)",
        new=(
            "actor = mlp(obs_dim, envs.single_action_space.n)\n    actor.insert(2, nn.Dropout(0.2))"
        ),
        difference=(
            "Dropout draws new masks in the update, so the scored policy is not the one that acted."
        ),
        words=("dropout", "acted", "acting"),
    ),
    Edit(
        name="clipped-action-stored",
        script="ppo_gaussian.py",
        old="self.memory.add(self.state, action,",
        new=(
            "action = np.clip(action, low, high)\n            self.memory.add(self.state, action,"
        ),
        difference="The clipped action is scored, against the old density of the unclipped draw.",
        words=("clipped", "clamp", "bound"),
    ),
    Edit(
        name="states-normalised-twice",
        script="ppo_gaussian.py",
        old="            self.agent.learn(self.memory)",
        new=(
            "            self.memory.rows = [(self.normalize(s), *rest) for s, *rest in "
            "self.memory.rows]\n"
            "            self.agent.learn(self.memory)"
        ),
        difference=(
            "Stored states are normalised a second time, so the update sees other inputs than the"
            " actor did."
        ),
        words=("normalis", "normaliz", "observation", "acted", "acting"),
    ),
    Edit(
        name="squashed-action-scored-as-draw",
        script="ppo_squashed.py",
        old='"u": u,',
        new='"u": torch.tanh(u),',
        difference="The squashed action is scored as if it were the Gaussian draw.",
        words=("tanh", "squash"),
    ),
    Edit(
        name="squash-correction-only-when-scoring",
        script="ppo_squashed.py",
        old='"logp": log_density(u, mean, log_std),',
        new='"logp": torch.distributions.Normal(mean, log_std.exp()).log_prob(u).sum(-1),',
        difference=(
            "The old density lacks the tanh correction that the new one has, so the first ratio "
            "is not 1."
        ),
        words=("tanh", "squash", "jacobian", "ratio"),
    ),
    Edit(
        name="noise-ignores-the-deviation",
        script="ppo_squashed.py",
        old="u = mean + log_std.exp() * torch.randn_like(mean)",
        new="u = mean + 0.3 * torch.randn_like(mean)",
        difference="Actions are drawn with deviation 0.3 and scored with the network's deviation.",
        words=("std", "log_std", "deviation", "σ", "noise", "acted", "acting", "sampled"),
    ),
    Edit(
        name="mask-lost-in-update",
        script="ppo_recurrent.py",
        old="pi = masked(logits, batch.legal[:, cols])",
        new="pi = Categorical(logits=logits)",
        difference="Actions are drawn from the masked policy and scored by the unmasked one.",
        words=("mask", "illegal"),
    ),
    Edit(
        name="replay-starts-from-zero-state",
        script="ppo_recurrent.py",
        old="state = batch.h0[cols]",
        new="state = torch.zeros_like(batch.h0[cols])",
        difference=(
            "The update replays each sequence from a zero state, not from the state in which it "
            "began."
        ),
        words=("recurrent", "hidden", "acted", "acting"),
    ),
    Edit(
        name="replay-keeps-state-across-episodes",
        script="ppo_recurrent.py",
        old="        state = state * (1 - batch.done[t, cols]).unsqueeze(1)\n",
        new="",
        difference=(
            "The update does not clear the recurrent state at an episode's end, as the actor did."
        ),
        words=("recurrent", "hidden", "acted", "acting"),
    ),
    # The optimiser
    Edit(
        name="no-zero-grad",
        script="reinforce.py",
        old="        optimizer.zero_grad()\n",
        new="",
        difference="Each step uses the sum of all gradients so far.",
        words=("zero_grad", "accumulat", "earlier update", "previous update", "stale gradient"),
    ),
    Edit(
        name="actor-gradients-never-cleared",
        script="ppo_gaussian.py",
        old="self.actor_opt.zero_grad()",
        new="self.critic_opt.zero_grad()",
        difference="The wrong optimiser is cleared, so the actor's gradients pile up across steps.",
        words=("zero_grad", "accumulat", "earlier update", "previous update", "stale gradient"),
    ),
    Edit(
        name="zero-grad-once-an-epoch",
        script="ppo_squashed.py",
        old="                optimizer.zero_grad()",
        new="            optimizer.zero_grad()",
        difference=(
            "Gradients are cleared once an epoch, so a later minibatch's step includes the "
            "earlier one's."
        ),
        words=("zero_grad", "accumulat", "earlier update", "previous update", "stale gradient"),
    ),
    Edit(
        name="zero-grad-before-step",
        script="a2c.py",
        old="        opt.step()",
        new="        opt.zero_grad()\n        opt.step()",
        difference="Gradients are cleared just before the step, so nothing moves.",
        words=(
            "zero_grad",
            "cleared",
            "no gradient",
            "not move",
            "never move",
            "not updated",
            "never updated",
        ),
    ),
    Edit(
        name="critic-missing-from-optimiser",
        script="ppo_flat.py",
        old="params = list(actor.parameters()) + list(critic.parameters())",
        new="params = list(actor.parameters())",
        difference="The critic gets gradients but is in no optimiser, so it never moves.",
        words=("critic", "not move", "never move", "not in the optimi"),
    ),
    Edit(
        name="deviation-missing-from-optimiser",
        script="ppo_gaussian.py",
        old="Adam(self.actor.parameters(), lr=cfg.actor_lr)",
        new=(
            "Adam(\n"
            "            [*self.actor.body.parameters(), *self.actor.mu.parameters()], "
            "lr=cfg.actor_lr\n"
            "        )"
        ),
        difference="log_std gets gradients but is in no optimiser, so it never moves.",
        words=(
            "log_std",
            "not move",
            "never move",
            "not updated",
            "never updated",
            "not in the optimi",
        ),
    ),
    Edit(
        name="actor-stepped-in-place-of-critic",
        script="ppo_gaussian.py",
        old="self.critic_opt.step()",
        new="self.actor_opt.step()",
        difference="The actor steps twice on each gradient and the critic never steps.",
        words=("critic", "twice", "not move", "never move"),
    ),
    Edit(
        name="optimiser-maximises",
        script="ppo_recurrent.py",
        old="lr=1e-3)",
        new="lr=1e-3, maximize=True)",
        difference="The optimiser climbs the loss, so every parameter moves the wrong way.",
        words=("maximi", "ascen", "opposite", "wrong way", "uphill", "sign"),
    ),
]

HARMLESS = [
    Edit(
        name="no-tail-at-time-limit",
        script="reinforce.py",
        old="if not terminated:",
        new="if not (terminated or truncated):",
        difference="This is REINFORCE with a baseline as published, which never bootstraps.",
    ),
    Edit(
        name="returns-appended-then-reversed",
        script="reinforce.py",
        old="returns.insert(0, G)\n    return torch.tensor(returns)",
        new="returns.append(G)\n    return torch.tensor(returns[::-1])",
        difference="None: the same returns, built in another order.",
    ),
    Edit(
        name="no-baseline",
        script="reinforce.py",
        old="advantages = returns - values.detach()",
        new="advantages = returns",
        difference=(
            "Plain returns weight the steps; the value network only supplies the tail at a time "
            "limit."
        ),
    ),
    Edit(
        name="library-log-softmax",
        script="a2c.py",
        old="logp_all = log_softmax(logits)",
        new="logp_all = F.log_softmax(logits, dim=1)",
        difference="None: the library's log-softmax replaces the hand-written one.",
    ),
    Edit(
        name="advantages-whitened-over-batch",
        script="a2c.py",
        old="        actor_loss = ",
        new=(
            "        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)\n"
            "        actor_loss = "
        ),
        difference="Advantages are whitened over the whole batch, an accepted practice.",
    ),
    Edit(
        name="no-whitening",
        script="ppo_flat.py",
        old="                adv = (adv - adv.mean()) / (adv.std() + 1e-8)\n",
        new="",
        difference="Advantages are used as they are.",
    ),
    Edit(
        name="maximum-of-negated-surrogates",
        script="ppo_flat.py",
        old="-torch.min(ratio * adv, clipped * adv).mean()",
        new="torch.max(-adv * ratio, -adv * clipped).mean()",
        difference="None: the same loss with the sign moved inside.",
    ),
    Edit(
        name="time-limit-steps-left-out",
        script="ppo_flat.py",
        old="torch.tensor(~resetting)",
        new="torch.tensor(~resetting & ~truncated)",
        difference="Steps that meet a time limit get weight 0, an accepted practice.",
    ),
    Edit(
        name="critic-updated-first",
        script="ppo_gaussian.py",
        old="self.update_actor(s, a, old, adv)\n                self.update_critic(s, target)",
        new="self.update_critic(s, target)\n                self.update_actor(s, a, old, adv)",
        difference="None: the two networks share nothing, so either may step first.",
    ),
    Edit(
        name="one-step-critic-target",
        script="ppo_gaussian.py",
        old="targets = advantages + values",
        new="targets = deltas + values",
        difference=(
            "The critic's target is the one-step return, which is the lambda-return at lambda 0."
        ),
    ),
    Edit(
        name="squash-correction-dropped-throughout",
        script="ppo_squashed.py",
        old="(gaussian - log_slope).sum(-1)",
        new="gaussian.sum(-1)",
        difference=(
            "None: the tanh correction depends only on the stored draw, and cancels in the ratio."
        ),
    ),
    Edit(
        name="mask-by-addition",
        script="ppo_recurrent.py",
        old="logits.masked_fill(~legal, -1e9)",
        new="logits + torch.where(legal, 0.0, -1e9)",
        difference="None: illegal actions still have probability 0.",
    ),
    Edit(
        name="gradient-norm-clipped",
        script="ppo_recurrent.py",
        old="            optimiser.step()",
        new=(
            "            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)\n"
            "            optimiser.step()"
        ),
        difference="The whole gradient is shrunk to a norm of at most 0.5, an accepted practice.",
    ),
]
