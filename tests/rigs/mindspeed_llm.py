"""The real MindSpeed-LLM on CPU ranks. Tests in tests/ascend/test_llm_*.py take the `llm` fixture:

    base = llm.trained(f"{QWEN3} {PP2}")                  # four steps, saved at 2 and 4; shared between tests
    run = llm.run(f"{QWEN3} {PP2} --load {base.halfway}")  # pretrain_gpt.py, or posttrain_gpt.py with --stage
    assert_exact_resume(run, base.run)
    oracle = llm.run(f"{QWEN3} --load {llm.converted('qwen3')} {WEIGHTS_ONLY}", ranks=1, stock=True)
    message = llm.refusal(f"{QWEN3} --compress-optimizer")
    assert llm.logit_error(exported_folder, base.run, step=3) < 1e-4   # for an export of iteration 2

The flags are in llm_recipes.py, and the checks and the Record of each of `run.ranks` in runs.py. `hook=` is
a module-level function that each rank calls with its Record, after the imports and before the script.
Run them with `scripts/ascend tests/ascend/test_llm_training.py`. Each job takes several seconds, so share them.
"""

import functools

from tests.rigs import llm_inputs, sources
from tests.rigs.program import Program

# Imported once. They also look for a device, and must find none.
_LIBRARIES = """
    torch.distributed.checkpoint transformers.modeling_utils transformers.models.auto.tokenization_auto peft datasets
"""
_HANDLERS = {
    "corpus": "GeneralPretrainHandler --append-eod",
    "chats": "AlpacaStyleInstructionHandler --prompt-type qwen",
    "pairs": "AlpacaStylePairwiseHandler --prompt-type qwen",
}


class MindSpeedLLM(Program):
    def __init__(self, workspace):
        folders = sources.folders("MINDSPEED_LLM", "MINDSPEED", "MEGATRON", "MINDSPEED_LLM_PACKAGES")
        super().__init__(folders, _LIBRARIES.split(), workspace)
        self._datasets = {}
        self._converted = {}

    def run(self, flags, ranks=2, **options):
        words = flags.split()
        stage = words[words.index("--stage") + 1] if "--stage" in words else None
        data = self._dataset({None: "corpus", "sft": "chats", "dpo": "pairs"}[stage])
        script = "posttrain_gpt.py" if stage else "pretrain_gpt.py"
        if "deepseek4" in words and not stage:
            script = "pretrain_deepseek4.py"
        return self.launch(script, [*self._tokenizer_flags(), "--data-path", data, *words], ranks, **options)

    @functools.cached_property
    def tokenizer(self):
        folder = self.workspace / "tokenizer"
        self.compute(llm_inputs.write_tokenizer, folder)
        return folder

    def hugging_face(self, model):
        """The folder of one of llm_inputs.MODELS."""
        folder = self.workspace / model
        if not folder.exists():
            self.compute(llm_inputs.write_model, folder, model, self.tokenizer)
        return folder

    def converted(self, model, layout=""):
        """That model, through convert_ckpt_v2.py. `layout` has its flags, such as --target-tensor-parallel-size 2."""
        if (model, layout) not in self._converted:
            folder = self.new_folder("converted")
            model_type = llm_inputs.MODELS[model][0].replace("_", "-")
            flags = f"""
                --load-model-type hf --save-model-type mg --model-type-hf {model_type}
                --load-dir {self.hugging_face(model)} --save-dir {folder} {layout}
            """
            self.launch("convert_ckpt_v2.py", flags.split(), 1, stock=True)
            self._converted[model, layout] = folder
        return self._converted[model, layout]

    def logit_error(self, folder, run, step, *, cap=None, length=None, logits=None):
        """How far transformers' logits for `folder` are from those of that step, relative to their norm. TP 1 only.

        `cap` is the run's --output-logit-softcapping. Only the first `length` tokens count.
        `logits` is a function to use in place of llm_inputs.logits.
        """
        tokens = next(rank.tokens[step] for rank in run.ranks if step in rank.tokens)
        expected = next(rank.logits[step] for rank in run.ranks if step in rank.logits)
        found = logits(folder, tokens) if logits else self.compute(llm_inputs.logits, folder, tokens)
        found = found[:, :length]
        expected = expected[:, :length, : found.shape[-1]].float()
        if cap:
            expected = cap * (expected / cap).tanh()
        return float((found - expected).norm() / expected.norm())

    def _tokenizer_flags(self):
        return ["--tokenizer-type", "PretrainedFromHF", "--tokenizer-name-or-path", str(self.tokenizer)]

    def _dataset(self, kind):
        """The --data-path of text that preprocess_data.py has tokenized."""
        if kind not in self._datasets:
            prefix = self.new_folder("data") / kind
            llm_inputs.write_text(prefix.with_suffix(".jsonl"), kind)
            flags = f"""
                --input {prefix}.jsonl --output-prefix {prefix} --handler-name {_HANDLERS[kind]}
                --workers 1 --cache-dir {prefix.parent / "cache"}
            """
            self.launch("preprocess_data.py", [*flags.split(), *self._tokenizer_flags()], 1, stock=True)
            self._datasets[kind] = f"{prefix}_text_document" if kind == "corpus" else str(prefix)
        return self._datasets[kind]
