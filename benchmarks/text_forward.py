"""Times a new process's first text embedding, with clipmini's text forward pass and with transformers' own.

python benchmarks/text_forward.py [MODEL]
"""

import statistics
import sys

from measure import measure_command

PROGRAMS = {
    "import torch": "import torch",
    "clipmini": "import sys, clipmini; clipmini.load(pretrained=sys.argv[1]).encode_texts(['a dog in snow'])",
    # The same cached tokenizer, so that only the forward pass differs.
    "transformers": """
import sys, clipmini, torch, transformers
input_ids, _ = clipmini.load(pretrained=sys.argv[1]).tokenizer.encode_batch(['a dog in snow'])
with torch.no_grad():
    transformers.AutoModel.from_pretrained(sys.argv[1], local_files_only=True).get_text_features(input_ids=input_ids)
""",
}

if __name__ == "__main__":
    model_name = sys.argv[1] if len(sys.argv) > 1 else "google/siglip2-base-patch16-224"
    for name, program in PROGRAMS.items():
        _warmup, *runs = (measure_command([sys.executable, "-c", program, model_name]) for _ in range(6))
        print(f"{name:<13} {statistics.median(run.seconds for run in runs):.1f} s")
