"""Ask vLLM, or any server that has its additions to the OpenAI API, through /v1/completions."""

from typing import Any

from ckptfix.live.client import Client, reading_reply, require_full, top_of
from ckptfix.live.distance import TOP, Top

_COMPLETIONS = "/v1/completions"
_TOKEN_ID = "token_id:"


class VllmClient(Client):
    """Asks a vLLM server."""

    engine = "vllm"
    version_path = "/version"

    def require_warm(self, timeout: float) -> None:
        """It lists its model only once it can run it."""

    def _complete(self, prompt: list[int], **settings: Any) -> Any:
        return self.connection.ask(_COMPLETIONS, {"model": self.model, "prompt": prompt, "temperature": 0, **settings})

    def read(self, prompt: list[int]) -> list[Top]:
        reply = self._complete(prompt, max_tokens=1, prompt_logprobs=TOP)
        with reading_reply(self.connection, _COMPLETIONS, "prompt_logprobs for each token of the prompt"):
            positions = reply["choices"][0].get("prompt_logprobs") or []
            if len(positions) != len(prompt):
                raise ValueError(f"{len(positions)} positions for {len(prompt)} tokens")
            entries = [{int(token): entry["logprob"] for token, entry in at.items()} for at in positions[1:]]
            tops = list(map(top_of, entries))
            if any(token not in at for token, at in zip(prompt[1:], entries, strict=True)):
                raise ValueError("they are for other tokens than those sent")
            require_full(tops)
            return tops

    def generate(self, prompt: list[int], count: int) -> tuple[list[int], list[Top]]:
        reply = self._complete(prompt, max_tokens=count, logprobs=TOP, ignore_eos=True, return_tokens_as_token_ids=True)
        with reading_reply(self.connection, _COMPLETIONS, "log-probabilities by token id for the generated tokens"):
            found = reply["choices"][0]["logprobs"]
            if not all(token.startswith(_TOKEN_ID) for token in found["tokens"]):
                raise ValueError("the tokens are text")
            tokens = [int(token.removeprefix(_TOKEN_ID)) for token in found["tokens"]]
            tops = [
                top_of({int(token.removeprefix(_TOKEN_ID)): value for token, value in at.items()})
                for at in found["top_logprobs"]
            ]
            if not len(tokens) == len(tops) == count:
                raise ValueError(f"{len(tops)} positions for {count} tokens")
            return tokens, tops
