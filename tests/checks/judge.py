"""A judge of what an edit did to a function. It shares no code with the checks.

It compares a mutant with its original on random numbers, and tests the claims of an explanation by
impulses and differences of its own.
"""

import re
from types import SimpleNamespace

import numpy as np

import tabpg
from tests.checks.mutator import GAMMA, LAM, compiled

# Explanations are about short episodes, so the one call that has a long one is passed over.
SHORT = 20


class Judge:
    """It takes the flags of the batches that a check supplies, and fills in numbers of its own."""

    def __init__(self, style):
        self.style, self.original, layouts = style, compiled(style.source), {}

        def record(*arguments):
            fields = {key: np.array(value) for key, value in dict(arguments[-1]).items()}
            flags = b"".join(fields[key].tobytes() for key in ("terminated", "truncated", "mask"))
            if fields["t"].max() < SHORT:
                layouts.setdefault(flags, fields)
            return self.original(*arguments)

        verb = tabpg.check_loss if style.is_loss else tabpg.check_advantages
        verb(record, backend="numpy", **style.options)
        wanted = max(layouts.values(), key=lambda each: each["mask"].size)["mask"].shape
        self.turned, self.rng = style.options.get("time_major"), np.random.default_rng(0)
        kept = [f for f in layouts.values() if f["mask"].shape == wanted or len(wanted) == 1]
        self.batches = [self._filled(each) for each in kept[: 100 if len(wanted) == 1 else 12]]
        self.batches = self.batches[: 2 if style.is_loss else None]

    def _filled(self, fields):
        """Rows first, with random rewards, values, advantages, logits and ratios."""
        f = {k: np.atleast_2d(v.T if self.turned else v) for k, v in fields.items() if v.ndim}
        shape, grouped = f["mask"].shape, "group" in self.style.options
        f["rewards"] = self.rng.normal(0, 1.5, shape) * (f["done"] if grouped else f["mask"])
        if grouped:
            f["rewards"][:4] = f["done"][:4]
        f["values"], f["finals"], f["advantages"] = self.rng.normal(0, 1.5, (3, *shape))
        f["z"] = self.rng.normal(size=(*shape, 3))
        f["ratios"] = self.rng.choice([0.5, 0.78, 0.82, 1, 1.19, 1.22, 1.26, 1.3, 1.5, 4], shape)
        f["k1"] = self.rng.normal(0, 0.4, shape)
        return f

    def output(self, fn, f):
        """The weights at the real steps, or a loss's ascent direction in every logit."""
        grouped, ends = "group" in self.style.options, f["done"].copy()
        ends[:, -1] = True
        b = dict(f, gamma=1.0 if grouped else GAMMA, lam=LAM)
        b["next_values"] = np.where(ends, f["finals"] * (not grouped), np.roll(f["values"], -1, 1))
        cut = f["truncated"] & ~f["terminated"]
        b["bootstrapped_rewards"] = f["rewards"] + b["gamma"] * b["next_values"] * cut
        b["last_values"] = b["next_values"][np.arange(len(cut)), f["mask"].sum(1) - 1]
        logs = f["z"] - np.log(np.exp(f["z"]).sum(-1, keepdims=True))
        logp = np.take_along_axis(logs, f["actions"][..., None], -1)[..., 0]
        b["old_logp"], b["ref_logp"] = logp - np.log(f["ratios"]), logp - f["k1"]
        lone = self.style.options.get("layout") == "episode"
        for key, value in b.items():
            if np.ndim(value) == 2:
                b[key] = value.T if self.turned else value[0] if lone else value
        b = SimpleNamespace(**b)
        if not self.style.is_loss:
            out = np.asarray(fn(b), float)
            assert out.shape == b.mask.shape
            return np.where(f["mask"], np.atleast_2d(out.T if self.turned else out), 0)
        base, slopes = float(fn(f["z"], b)), np.zeros(f["z"].shape)
        for index in np.ndindex(slopes.shape):
            moved = f["z"].copy()
            moved[index] += 1e-7
            slopes[index] = (base - fn(moved, b)) / 1e-7
        return slopes * len(cut)

    def outputs(self, fn):
        return np.concatenate([self.output(fn, each).ravel() for each in self.batches])

    def kind(self, source):
        """ "broken", "harmless", "accepted" (a scale or a practice) or "faulty"."""
        try:
            with np.errstate(all="ignore"):
                mine = self.outputs(compiled(source))
        except Exception:
            return "broken"
        if not np.isfinite(mine).all():
            return "broken"
        if not hasattr(self, "sound"):
            others = [self.style.source.replace(*edit) for edit in self.style.accepted]
            self.sound = [self.outputs(compiled(each)) for each in (self.style.source, *others)]
        if np.allclose(mine, self.sound[0], atol=1e-5):
            return "harmless"
        for sound in self.sound:
            scale = mine @ sound / (sound @ sound)
            if scale > 1e-9 and np.allclose(mine / scale, sound, rtol=0, atol=5e-5):
                return "accepted"
        return "faulty"

    def claims(self, source, verdict):
        """Whether each claim that can be read from the explanation is true."""
        mutant, text = compiled(source), verdict.explanation.replace("−", "-")
        for match in re.finditer(
            r"(\d) steps?, ([a-z ]+?)(?: in its row's last column)?(, apart[^:]*)?: (.*)", text
        ):
            yield from self._episode_claims(mutant, *match.groups())
        for match in re.finditer(
            r"At ratio (\S+) with A ([<>]) 0 the weight is (.*?), and should be (.*?)\.(?: |$)",
            text,
            re.M,
        ):
            ratio, sign = float(match[1]), 1 if match[2] == ">" else -1
            said = [_number(each.removesuffix("A") or "1") for each in match.groups()[2:]]
            found = [self._factors(fn, ratio, sign) for fn in (mutant, self.original)]
            yield all(
                np.isclose(*pair, rtol=0.02, atol=1e-3).any()
                for pair in zip(said, found, strict=True)
            )
        if "opposite of the right sign" in text:
            mine, right = (self._policy_term(fn) for fn in (mutant, self.original))
            yield mine @ right < 0
        for match in re.finditer(
            r"The (entropy|KL) term has the coefficient (\S+), and should have (\S+)\.", text
        ):
            yield self._coefficient_holds(mutant, match[1], float(match[2]), float(match[3]))
        if "shifted or scaled by numbers of its own" in text:
            f = self.batches[0]
            mine, right = (self.output(fn, f).ravel() for fn in (mutant, self.original))
            yield abs(np.corrcoef(mine, right)[0, 1]) > 1 - 1e-9 and not np.allclose(mine, right)
        if "Its gradient is 0 at every step" in text:
            yield not self.output(mutant, self._calm()).any()
        if "exp(log π - ref_logp)" in text:
            moved = self._policy_term(mutant, k1=np.full(self.batches[0]["mask"].shape, 0.1))
            yield np.allclose(moved, np.exp(0.1) * self._policy_term(mutant), atol=1e-4)
        if "The logits of padding get a gradient" in text:
            yield any(self.output(mutant, f)[~f["mask"]].any() for f in self.batches)
        if re.search("multiple of the score|under one policy|the weight π A", text):
            yield self._is_no_score(mutant)
        if re.search(
            "With every (advantage|reward and value) at 0|the KL term adds|also has the", text
        ):
            blanks = [self._calm(0, f) | {"k1": f["k1"]} for f in self.batches]
            pairs = ((self.output(mutant, f), self.output(self.original, f)) for f in blanks)
            yield not all(np.allclose(*pair, atol=1e-4) for pair in pairs)

    def _calm(self, size=1, f=None):
        """The first batch on-policy, at the reference, and with its signal multiplied."""
        f = f or self.batches[0]
        scaled = {key: size * f[key] for key in ("rewards", "values", "finals", "advantages")}
        return dict(f, ratios=np.ones(f["mask"].shape), k1=0 * f["k1"], **scaled)

    def _weights(self, fn, f):
        out = self.output(fn, f)
        if not self.style.is_loss:
            return out
        chances = np.exp(f["z"]) / np.exp(f["z"]).sum(-1, keepdims=True)
        score = np.eye(3)[f["actions"]] - chances
        return (out * score).sum(-1) / (score**2).sum(-1)

    def _policy_term(self, fn, **changes):
        with_signal, without = (self._weights(fn, self._calm(size) | changes) for size in (1, 0))
        return (with_signal - without)[self.batches[0]["mask"]]

    def _factors(self, fn, ratio, sign):
        before = self._policy_term(fn)
        after = self._policy_term(fn, ratios=np.full(self.batches[0]["mask"].shape, ratio))
        overall = np.sign(before @ self._policy_term(self.original)) or 1
        side = overall * sign * before > 0.1 * abs(before).max()
        return after[side] / before[side]

    def _coefficient_holds(self, mutant, term, said, wanted):
        f = dict(self._calm(0), k1=self.batches[0]["k1"] * (term == "KL"))
        mine, right = (self.output(fn, f)[f["mask"]].ravel() for fn in (mutant, self.original))
        if term == "KL":
            varying = mine - self.output(mutant, self._calm(0))[f["mask"]].ravel()
            if abs(varying).max() < 1e-5:
                return said == 0 or bool(mine.any())
            mine = varying
        policy = [self._policy_term(fn) for fn in (mutant, self.original)]
        scales = 1, np.linalg.norm(policy[0]) / np.linalg.norm(policy[1])
        if not wanted:
            return bool(abs(mine - right).max() > 1e-4)
        found = wanted * (mine @ right) / (right @ right)
        return any(abs(found - said * scale) <= 0.02 * abs(found) + 1e-4 for scale in scales)

    def _is_no_score(self, mutant):
        moved = self._policy_term(mutant, z=self.batches[0]["z"][..., ::-1].copy())
        return not np.allclose(self._policy_term(mutant), moved, atol=1e-4)

    def _episode_claims(self, mutant, length, ending, factor, text):
        scale = float(factor.split()[-1]) if factor else 1.0
        pattern = r"A(\d) takes (\S+) of (.*?), and should take (\S+?)[;.](?: |$)"
        for step, said, what, wanted in re.findall(pattern, text):
            claim = _number(said), _number(wanted)
            places = list(self._episodes(int(length), ending))
            pairs = (self._shares(mutant, *place, int(length), int(step), what) for place in places)
            yield any(np.allclose(claim, pair / scale, rtol=3e-3, atol=2e-3) for pair in pairs)
        if curve := re.search(r"given at step 0 at (.*), A0 is (.*), and should be (.*)\.", text):
            points, *said = (np.array(re.split(", | and ", x), float) for x in curve.groups())
            f, real = self._calm(), self.batches[0]["mask"]
            for fn, values in zip((mutant, self.original), said, strict=True):
                given = (f | {"advantages": np.full(real.shape, point)} for point in points)
                found = np.array([self._weights(fn, each)[real] for each in given])
                yield np.isclose(found.T, values, rtol=0.01, atol=0.02).all(axis=1).any()
        elif curve := re.search(r"[Ww]ith (.*?) (?:at|moved by) .*, A(\d) is", text):
            places = self._episodes(int(length), ending)
            pairs = (self._shares(mutant, *p, int(length), int(curve[2]), curve[1]) for p in places)
            yield any(abs(mine - right) > 1e-3 for mine, right in pairs)

    def _episodes(self, length, ending):
        for f in self.batches:
            for row, first in np.argwhere(f["episode_starts"] & f["mask"]):
                ends = np.flatnonzero(f["done"][row, first:])
                last = first + ends[0] if len(ends) else f["mask"].shape[1] - 1
                flags = [name for name in ("terminated", "truncated") if f[name][row, last]]
                if (
                    last - first + 1 == length
                    and (" and ".join(flags) or "cut by the end of its row") == ending
                ):
                    yield f, row, first

    def _shares(self, mutant, f, row, first, length, step, what):
        """The mutant's and the original's coefficient of `what` in one step's weight."""
        array = (
            "rewards"
            if re.search(r"^r\d|reward", what)
            else "advantages"
            if "advantage" in what
            else "values"
        )
        where = np.zeros(f["mask"].shape, bool)
        own = where.copy()
        own[row, first : first + length] = True
        order, at = np.flatnonzero(f["mask"]), np.flatnonzero(own[f["mask"]])
        near = order[[(at[-1] + 1) % len(order), at[0] - 1]]
        group = (np.arange(len(own)) // 4 == row // 4)[:, None]
        if index := re.search(r"^r(\d)|V\(s(\d)|step (\d)", what):
            t = int(index[1] or index[2] or index[3])
            array, t = ("finals", t - 1) if t == length else (array, t)
            where[row, first + t] = True
        elif "another answer" in what:
            where.flat[np.flatnonzero(group & ~own & f["done"])[0]] = True
        elif "other groups" in what:
            where = ~group & f["done"]
        elif "other episodes" in what:
            where = f["mask"] & ~own
            where.flat[near] = False
        else:
            where.flat[near[int("previous" in what)]] = True
        calm = f | {"ratios": np.ones(own.shape), "k1": 0 * f["k1"]}
        raised = calm | {array: f[array] + where}
        functions = mutant, self.original
        if "std(a)" in self.style.source:
            functions = [self._unwhitened(fn) for fn in functions]
        return np.array(
            [
                (self._weights(fn, raised) - self._weights(fn, calm))[row, first + step]
                for fn in functions
            ]
        )

    def _unwhitened(self, fn):
        """Gives the argument of the function's last call to `std`, if it makes one."""

        def inner(b):
            seen, std = [], fn.__globals__["std"]
            fn.__globals__["std"] = lambda a: (seen.append(a), std(a))[1]
            out = fn(b)
            fn.__globals__["std"] = std
            return (
                seen[-1] * np.sign(np.corrcoef(out.ravel(), seen[-1].ravel())[0, 1])
                if seen
                else out
            )

        return inner


def _number(text):
    """A coefficient as an explanation writes it."""
    text = text.strip().translate({ord(c): f"**{i + 2}" for i, c in enumerate("²³⁴⁵")})
    text = re.sub(r"(?<=[\dγλ])(?=[γλ(])", "*", text)
    return eval(text or "1", {"γ": GAMMA, "λ": LAM})
