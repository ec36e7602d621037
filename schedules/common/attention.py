"""The roles of the axes in an attention."""

from tvm_ext.problems import Attention, nominal

_ASSUMED_SIZE = 256


class Labels:
    """Each is a string of the labels in that role; a kernel needs one in all but `batch`."""

    def __init__(self, problem: Attention) -> None:
        scores, mixing, self.key = problem.scores, problem.mixing, problem.key
        self.sizes = scores.sizes | mixing.sizes
        queries, keys, values, both, result = self.terms = [
            "".join(x for x in term if self.sizes[x] != 1)
            for term in (*scores.terms, mixing.terms[1], scores.result, mixing.result)
        ]
        self.depth = "".join(x for x in queries if x not in both)
        self.value = "".join(x for x in values if x not in both)
        self.own = "".join(x for x in both if x not in keys + values)  # the queries' alone
        self.query = max(self.own, key=self.nominal, default="")
        self.batch = "".join(x for x in both if x not in (self.key, self.query))
        self.has_roles = (
            len(self.depth) == len(self.value) == 1
            and all(len(set(term)) == len(term) for term in self.terms)
            and {*keys} - {*both} == {self.depth}
            and {*result} == {*self.batch, *self.query, self.value}
            and self.key in values
            and self.key not in queries
        )
        self.fits = self.has_roles and bool(self.query)

    def nominal(self, label: str) -> int:
        return nominal(self.sizes.get(label, 1), _ASSUMED_SIZE)
