"""Print the table in docs/agents.md: the decode speed of rewriting a 100-line file with one change."""

import argparse
import time
from pathlib import Path

from benchmarks.harness import say, table
from benchmarks.programs import Programs
from draftwire.client import Chat, Client, Completion
from draftwire.process.options import DEFAULT_TARGET

FILE = "".join(Path(argparse.__file__).with_name("colorsys.py").read_text().splitlines(keepends=True)[28:128])
TASK = f"```python\n{FILE}```\n\nRename the function rgb_to_yiq to to_yiq, and give the whole file."
CHAT = Chat(
    [{"role": "user", "content": TASK}, {"role": "assistant", "content": f"```python\n{FILE.splitlines()[0]}\n"}],
    continue_final_message=True,
)
PLAIN_TOKENS = 128  # plain decoding only gets slower as it goes on, so its beginning does it no injustice


def rewrite(client: Client, prediction: str, max_tokens: int = 2000) -> tuple[Completion, float]:
    """With its tokens a second, leaving out the first chunk."""
    stream = client.generate(CHAT, temperature=0, max_tokens=max_tokens, stop="```", prediction=prediction)
    first, started = next(stream), time.perf_counter()
    result = Completion.join([first, *stream])
    return result, (len(result.token_ids) - len(first.token_ids)) / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target-model", default=DEFAULT_TARGET)
    parser.add_argument("--drafters", nargs="+", default=["suffix", "HuggingFaceTB/SmolLM2-135M-Instruct"])
    options = parser.parse_args()
    with Programs() as programs:
        target = programs.target(f"--model={options.target_model}")
        plain, plain_speed = rewrite(programs.client(target), "", PLAIN_TOKENS)
        rows = [["Plain", f"{plain_speed:.1f}", "1.00", "1.0", ""]]
        for name in options.drafters:
            for prediction in ("", FILE):
                result, speed = rewrite(programs.client(target, programs.drafter(model=name).address), prediction)
                assert result.token_ids[:PLAIN_TOKENS] == plain.token_ids
                say(f"{name}: {speed:.1f} tokens a second, against {plain_speed:.1f}")
                usage = result.finish.usage
                rows.append(
                    [
                        name + ", with the prediction" * bool(prediction),
                        f"{speed:.1f}",
                        f"{speed / plain_speed:.2f}",
                        f"{usage.completion_tokens / result.finish.acceptance.rounds:.1f}",
                        f"{usage.accepted_prediction_tokens}, {usage.rejected_prediction_tokens}" * bool(prediction),
                    ]
                )
    changed = [line for line in result.text.splitlines() if line not in FILE.splitlines()]
    print(
        f"{len(result.token_ids)} tokens in {len(result.text.splitlines())} lines, of which these are new: {changed}\n"
    )
    print(table(["Drafter", "Tokens a second", "Over plain", "Tokens a round", "Accepted, rejected"], rows))


if __name__ == "__main__":
    main()
