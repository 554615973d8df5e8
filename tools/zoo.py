"""Train every causal-LM architecture of transformers, shrunk, under ZeRO-3 on two ranks, against one plain process.

Also ResNet and Whisper. Nothing is downloaded. Exits with 1 if any model is silently wrong or fails its validation, or
if under 97% are right. With --alarms, dropout stays on, and each model is only validated, under four strategies.
With --tensor the two ranks split the layers, and with --context the sequence. A model that draws noise is then left
out: they would draw other noise. With --expert they share out the experts, and only mixtures of experts are tried, of
which 90% must be right.
"""

import argparse
import copy
import functools
import json
import multiprocessing
import os
import re
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")

import torch
import torch._dynamo
import torch.distributed as dist
import transformers as hf
import transformers.models.llama.modeling_llama  # and with it, what every model imports
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import autopar

RANKS, STEPS, TOLERANCE, MAX_PARAMETERS, TIMEOUT_SECONDS = 2, 2, 2e-5, 20_000_000, 600
VOCABULARY = 128
OTHERS = ("resnet", "whisper-seq2seq")
VERDICTS = ("wrong", "alarm", "error", "skipped", "right", "dense")  # the worst first
VALIDATED: list[dict[str, Any]] = [
    dict(**layout, compute_dtype=dtype) for layout in (dict(zero=3), dict(pipeline=2)) for dtype in (None, "bfloat16")
]

_SIZES = {
    1: "n_shared_experts n_group topk_group first_k_dense_replace n_groups mamba_n_groups",
    2: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_decoder_layers num_blocks "
    "depth num_experts_per_tok moe_k moe_topk top_k_experts num_selected_experts",
    4: "num_attention_heads n_head n_heads num_heads num_key_value_heads decoder_attention_heads "
    "encoder_attention_heads num_decoder_attention_heads num_local_experts num_experts n_routed_experts "
    "moe_num_experts zero_expert_num linear_num_key_heads linear_num_value_heads linear_num_heads index_n_heads "
    "swa_num_attention_heads num_kv_heads",
    8: "rotary_dim qk_rope_head_dim qk_nope_head_dim state_size mamba_d_state ssm_state_size chunk_size "
    "mamba_chunk_size mamba_n_heads mamba_num_heads hidden_size_per_layer_input",
    16: "head_dim d_head d_kv v_head_dim kv_channels qk_head_dim kv_lora_rank q_lora_rank mamba_d_head mamba_head_dim "
    "linear_key_head_dim linear_value_head_dim linear_head_dim index_head_dim global_head_dim",
    64: "hidden_size n_embd d_model embed_dim emb_dim embedding_size word_embed_proj_dim lru_width "
    "attention_hidden_size input_embedding_size output_embedding_size embedding_dim",
    96: "intermediate_size n_inner ffn_dim d_ff dff d_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dim_ff "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp "
    "expert_ffn_hidden_size dense_intermediate_size",
    128: "mamba_d_ssm max_position_embeddings n_positions vocab_size vocab_size_per_layer_input decoder_vocab_size",
}
SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
UNSET = ("num_experts_per_tok", "n_routed_experts", "n_shared_experts", "num_key_value_heads")  # None by default
#: Settings that only fit together, which the general rule cannot know.
FITTING: dict[str, dict[str, Any]] = {
    "falcon_h1": dict(mamba_d_head=16),
    "dory": dict(n_input_layers=1, n_recurrent_layers=1, n_output_layers=1, num_hidden_layers=3, layer_types=None),
    "granitemoehybrid": dict(layer_types=["mamba", "attention"]),
    "hunyuan_v1_dense": dict(head_dim=16),
    "hunyuan_v1_moe": dict(head_dim=16, num_experts=4, moe_topk=2),
    "gemma3n_text": dict(num_kv_shared_layers=0),
    "lfm2_moe": dict(layer_types=["conv", "full_attention"], num_dense_layers=1),
    "kimi_linear": dict(num_experts_per_token=2),
    "mamba2": dict(num_heads=8),
    "gpt_neo": dict(attention_types=[[["global", "local"], 1]], attention_layers=["global", "local"]),
    "reformer": dict(axial_pos_embds=False, attn_layers=["local", "local"], local_attn_chunk_length=4),
    "xmod": dict(default_language="en_XX"),
    "jamba": dict(attn_layer_period=2, attn_layer_offset=1),
    "bamba": dict(attn_layer_indices=[1]),
    "recurrent_gemma": dict(block_types=["recurrent", "attention"]),
}


@dataclass
class Result:
    name: str
    verdict: str  # one of VERDICTS; skipped means that it does not train eagerly once shrunk
    detail: str = ""
    opaque: int = 0
    split: float | None = None  # the share of its layers' trained matrix weights that the ranks split


#: What a rank does with a model. It is given the model's name, its rank and a file for the ranks to meet at.
Test = Callable[[str, int, str], Result]


def shrunk(settings: dict[str, Any], dropout: float) -> dict[str, Any]:
    layers = settings.get("num_hidden_layers")
    small = {}
    for name, value in settings.items():
        if name == "per_layer_config":
            continue
        if isinstance(value, dict) and not name.startswith(("id2", "label2", "rope")):
            value = shrunk(value, dropout)
        elif name in SMALL and type(value) is int and value > 0:
            value = min(value, SMALL[name])
        elif name in UNSET and value is None:
            value = SMALL[name]
        elif isinstance(value, list) and len(value) == layers:  # one entry a layer: keep two kinds, if there are two
            value = [value[0], next((entry for entry in value if entry != value[0]), value[0])]
        elif isinstance(value, float) and any(word in name for word in ("drop", "jitter")):
            value = 0.0 if "layerdrop" in name else dropout
        elif name.endswith("_token_id") and type(value) is int:
            value = min(value, 2)
        small[name] = True if name == "is_decoder" else value
    if small.get("qk_rope_head_dim") and settings.get("head_dim") == settings["qk_rope_head_dim"]:
        small["head_dim"] = small["qk_rope_head_dim"]
    return small


def build(
    name: str, dropout: float = 0.0, length: int = 8
) -> tuple[torch.nn.Module, Callable[[int], dict[str, torch.Tensor]]]:
    def tokens(seed: int) -> dict[str, torch.Tensor]:
        ids = torch.randint(3, VOCABULARY - 1, (2, length), generator=torch.Generator().manual_seed(seed))
        return dict(input_ids=ids, labels=ids)

    def noise(seed: int, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=torch.Generator().manual_seed(seed))

    torch.manual_seed(0)
    if name == "resnet":
        config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], num_labels=5)
        return hf.ResNetForImageClassification(config), lambda seed: dict(
            pixel_values=noise(seed, 4, 3, 32, 32), labels=torch.arange(4)
        )
    family = name.removesuffix("-seq2seq")
    default = hf.AutoConfig.for_model(family)
    config = type(default).from_dict(shrunk(default.to_dict(), dropout) | FITTING.get(family, {}))
    if name == "whisper-seq2seq":
        config.max_source_positions = 8
        return hf.WhisperForConditionalGeneration(config), lambda seed: dict(
            input_features=noise(seed, 2, config.num_mel_bins, 16), labels=tokens(seed)["labels"]
        )
    with torch.device("meta"):
        count = sum(p.numel() for p in hf.AutoModelForCausalLM.from_config(copy.deepcopy(config)).parameters())
    if count > MAX_PARAMETERS:
        raise ValueError(f"it still has {count} parameters")
    return hf.AutoModelForCausalLM.from_config(config).float(), tokens


def train(model: torch.nn.Module, batches: Callable[[int], Any], ranks: list[int]) -> dict[tuple[int, int], float]:
    optimizer, losses = torch.optim.SGD(model.train().parameters(), lr=0.01, momentum=0.9), {}
    for step in range(STEPS):
        for rank in ranks:
            torch.manual_seed(step * RANKS + rank)  # a few models draw noise whatever their config says
            loss = model(**batches(step * RANKS + rank)).loss
            (loss / len(ranks)).backward()
            losses[step, rank] = loss.item()
        optimizer.step()
        optimizer.zero_grad()
    return losses


def draws_noise(model: torch.nn.Module, batch: dict[str, torch.Tensor]) -> bool:
    losses = set()
    for seed in range(2):
        torch.manual_seed(seed)
        losses.add(copy.deepcopy(model).train()(**batch).loss.item())
    return len(losses) > 1


def split_share(model: torch.nn.Module, plain: torch.nn.Module, batch: dict[str, torch.Tensor]) -> float:
    """The share of the elements that are split, of the matrices in numbered modules that get a gradient."""
    plain(**batch).loss.backward()
    layouts, sizes = autopar.explain(model).layouts, Counter[bool]()
    for name, weight in plain.named_parameters():
        if weight.dim() > 1 and weight.grad is not None and any(part.isdigit() for part in name.split(".")):
            sizes[layouts[name].startswith("split")] += weight.numel()
    return sizes[True] / max(sizes.total(), 1)


def experts_in(model: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    """The matrices of a model's routed experts, going by their names."""
    routed = re.compile(r"(?<!shared_)experts\.|moe\.(in|out)put_linear")
    return {name: weight for name, weight in model.named_parameters() if routed.search(name) and weight.dim() > 1}


def experts_share(model: torch.nn.Module) -> float:
    layouts, sizes = autopar.explain(model).layouts, Counter[bool]()
    for name, weight in experts_in(model).items():
        sizes[layouts.get(name, "").startswith("split")] += weight.numel()
    return sizes[True] / sizes.total()


def trial(strategy: autopar.Strategy, dtype: torch.dtype, name: str, rank: int, store: str) -> Result:
    try:
        model, own_batches = build(name, length=11 if strategy.context > 1 else 8)
        plain = copy.deepcopy(model.to(dtype))
        if strategy.expert > 1 and not experts_in(model):
            return Result(name, "dense")

        def batches(seed: int) -> dict[str, torch.Tensor]:
            return own_batches(seed // RANKS if strategy.shared_batch else seed)

        if strategy.tensor * strategy.context * strategy.expert > 1 and draws_noise(model, batches(0)):
            raise ValueError("it draws noise")
        expected = train(plain, batches, list(range(RANKS)))
        if not all(parameter.isfinite().all() for parameter in plain.parameters()):
            raise ValueError("its weights do not stay finite")
    except Exception as error:
        return Result(name, "skipped", _brief(error))
    try:
        dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=RANKS)
        autopar.compile(model, strategy)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", autopar.OpaqueWarning)
            warnings.simplefilter("error", autopar.ValidationWarning)
            losses = train(model, batches, [rank])
        with autopar.unsharded(model):
            gaps = {
                n: (p - plain.get_parameter(n)).abs().max().item() for n, p in model.named_parameters() if p.numel()
            }
    except (autopar.ValidationWarning, autopar.ValidationError) as alarm:
        return Result(name, "alarm", _brief(alarm))
    except Exception as error:
        traceback.print_exc()
        return Result(name, "error", _brief(error))
    gaps |= {f"loss of step {key[0]}": abs(loss - expected[key]) for key, loss in losses.items()}
    notes = [str(warning.message) for warning in caught if warning.category is autopar.OpaqueWarning]
    if wrong := [f"{what} is off by {gap:.1e}" for what, gap in gaps.items() if not gap <= TOLERANCE]:
        return Result(name, "wrong", wrong[0], len(notes))
    share = split_share(model, plain, batches(0)) if strategy.tensor > 1 else None
    share = experts_share(model) if strategy.expert > 1 else share
    notes_on_routes = [
        f"{path} {text}." for path, text in autopar.explain(model).routes.items() if "to a rank" not in text
    ]
    mixing = notes_on_routes + [
        f"{path} {text}." for path, text in autopar.explain(model).mixing.items() if "whole" in text
    ]
    return Result(name, "right", " ".join([*notes, *mixing[:1]]), len(notes), share)


def validation(name: str, rank: int, store: str) -> Result:
    """Validate one call under each strategy. The detail has each one's largest difference, or why there is none."""
    try:
        plain, batches = build(name, dropout=0.1)
        copy.deepcopy(plain).train()(**batches(rank)).loss.backward()
    except Exception as error:
        return Result(name, "skipped", _brief(error))
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=RANKS)
    warnings.simplefilter("error", autopar.ValidationWarning)
    details = []
    for strategy in VALIDATED:
        try:
            model = autopar.compile(copy.deepcopy(plain).train(), strategy)
            model(**batches(rank))
        except (autopar.ValidationWarning, autopar.ValidationError) as alarm:
            return Result(name, "alarm", f"{strategy}: {_brief(alarm)}")
        except Exception as error:
            details.append(f"raises {_brief(error)[:60]}")
        else:
            lines = autopar.explain(model).validations or ["eager"]
            details.append(lines[-1].rpartition("within ")[2].partition(", on")[0].rstrip("."))
    return Result(name, "right", " | ".join(details))


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0][:200]}"


def _rank(name: str, rank: int, store: str, pipe: Connection, test: Test) -> None:
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity_error()
    pipe.send(test(name, rank, store))
    pipe.poll(None)


def run(names: list[str], test: Test) -> Iterator[Result]:
    """Each model gets processes of its own, forked from this one, which has imported everything and run nothing."""
    context = multiprocessing.get_context("fork")
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            pipes = [context.Pipe() for _ in range(RANKS)]
            processes = [
                context.Process(target=_rank, args=(name, rank, f"{folder}/store", pipes[rank][1], test))
                for rank in range(RANKS)
            ]
            results = []
            try:
                for process in processes:
                    process.start()
                for process, (pipe, _) in zip(processes, pipes):
                    answered = pipe in wait([pipe, process.sentinel], TIMEOUT_SECONDS)
                    results.append(pipe.recv() if answered else Result(name, "error", "a rank died or hung"))
            finally:
                for process in processes:
                    process.kill()
                    process.join()
        yield min(results, key=lambda result: VERDICTS.index(result.verdict))


def in_float64(strategy: autopar.Strategy, off: Result) -> Result:
    """Tell a fault from rounding, which some models magnify: split products add up in another order."""
    (again,) = run([off.name], functools.partial(trial, strategy, torch.float64))
    return replace(again, detail=f"only in float64; in float32 {off.detail}") if again.verdict == "right" else off


def main() -> int:
    known = [*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *OTHERS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="model types; by default, all")
    parser.add_argument("--json", type=Path, metavar="FILE", help="append one line for each model")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--tensor", choices=("own", "shared"), help="split the layers, with this kind of batch")
    mode.add_argument("--context", action="store_true", help="split the sequence, which then has an odd length")
    mode.add_argument("--expert", action="store_true", help="share out the experts, of the models that have any")
    mode.add_argument("--alarms", action="store_true", help="look for false alarms of validation, with dropout on")
    args = parser.parse_args()
    if unknown := set(args.names) - set(known):
        parser.error(f"unknown model types: {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)
    if torch.version.cuda is None:  # a first trace fills caches for seconds; with CUDA it would forbid forking
        autopar.plan(torch.nn.Linear(2, 2), {}, torch.ones(3, 2), RANKS, symbolic=True)
    strategy = autopar.Strategy(zero=3, context=RANKS if args.context else 1, expert=RANKS if args.expert else 1)
    if args.tensor:
        strategy = autopar.Strategy(tensor=RANKS, shared_batch=args.tensor == "shared")
    verdicts, opaque, split = Counter[str](), 0, 0
    test = validation if args.alarms else functools.partial(trial, strategy, torch.float32)
    for result in run(args.names or known, test):
        if result.verdict == "dense":
            continue
        if (args.tensor or args.context or args.expert) and result.verdict == "wrong":
            result = in_float64(strategy, result)
        split += (result.split or 0) >= 0.9
        share = "" if result.split is None else f"{result.split:4.0%} split  "
        print(f"{result.name:28}{result.verdict:9}{share}{result.detail}", flush=True)
        verdicts[result.verdict] += 1
        opaque += result.opaque > 0
        if args.json:
            with args.json.open("a") as file:
                print(json.dumps(asdict(result)), file=file)
    tried = verdicts.total() - verdicts["skipped"]
    print(f"{verdicts['right']} of {tried} right, {verdicts['wrong']} silently wrong, {verdicts['error']} errors.")
    print(f"{verdicts['alarm']} fail their validation.")
    if args.tensor or args.expert:
        print(f"In {split}, at least nine tenths of the {'experts' if args.expert else 'layers'}' weights are split.")
    print(f"{opaque} have opaque regions. {verdicts['skipped']} do not train eagerly once shrunk.")
    return int(verdicts["wrong"] + verdicts["alarm"] > 0 or verdicts["right"] < (0.9 if args.expert else 0.97) * tried)


if __name__ == "__main__":
    sys.exit(main())
