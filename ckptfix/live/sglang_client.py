"""Ask SGLang through /generate: its /v1/completions gives no log-probabilities by token id."""

from typing import Any

from ckptfix.findings import EnvironmentFailure
from ckptfix.live.client import Client, reading_reply, require_full, top_of
from ckptfix.live.connection import NotReady
from ckptfix.live.distance import TOP, Top

_GENERATE = "/generate"


def _tokens(entries: list[Any]) -> list[int]:
    """Each entry is a log-probability, a token id and the token's text."""
    return [int(entry[1]) for entry in entries]


def _tops(positions: list[Any]) -> list[Top]:
    tops = [top_of({int(entry[1]): entry[0] for entry in at}) for at in positions]
    require_full(tops)
    return tops


class SglangClient(Client):
    """Asks an SGLang server."""

    engine = "sglang"
    version_path = "/server_info"

    def require_warm(self, timeout: float) -> None:
        """It lists its model before its first request, at which it may compile kernels for minutes."""
        try:
            self.connection.fetch("/health", timeout=timeout)
        except NotReady:
            raise
        except EnvironmentFailure:  # A gateway may have no such path.
            return

    def _ask(self, prompt: list[int], count: int, **settings: Any) -> Any:
        sampling = {"max_new_tokens": count, "temperature": 0, "ignore_eos": True}
        request = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True, "top_logprobs_num": TOP}
        return self.connection.ask(_GENERATE, request | settings)

    def read(self, prompt: list[int]) -> list[Top]:
        reply = self._ask(prompt, 1, logprob_start_len=0)
        with reading_reply(self.connection, _GENERATE, "log-probabilities for each token of the prompt"):
            tokens, positions = (
                _tokens(reply["meta_info"]["input_token_logprobs"]),
                reply["meta_info"]["input_top_logprobs"],
            )
            if len(positions) != len(prompt):
                raise ValueError(f"{len(positions)} positions for {len(prompt)} tokens")
            # It reports the last token of the vocabulary as 0.
            if any(token not in (sent, 0) for token, sent in zip(tokens, prompt, strict=True)):
                raise ValueError("they are for other tokens than those sent")
            return _tops(positions[1:])

    def generate(self, prompt: list[int], count: int) -> tuple[list[int], list[Top]]:
        reply = self._ask(prompt, count)
        with reading_reply(self.connection, _GENERATE, "log-probabilities for the generated tokens"):
            tokens, tops = (
                _tokens(reply["meta_info"]["output_token_logprobs"]),
                _tops(reply["meta_info"]["output_top_logprobs"]),
            )
            if not len(tokens) == len(tops) == count:
                raise ValueError(f"{len(tops)} positions for {count} tokens")
            return tokens, tops
