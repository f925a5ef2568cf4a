"""Patching changes nothing but speed, touches no other model, and can be undone."""

import copy
import gc
import inspect
import pickle
import subprocess
import sys
import types
import weakref

import pytest
import torch
import transformers
from parity import assert_same, launches, step, stock_and_fused
from torch import nn
from zoo import SMALL, build, padded, plain

import fusedlm
from fusedlm._hf import model as patching_model
from fusedlm._hf import versions


def kernels_run(model):
    with launches() as ran:
        model(**plain())
    return set(ran)


LEAF_KERNELS = {"norm_forward", "rope", "rope_tables", "attention_forward", "activation_forward", "head_forward"}
ATTENTION_HALF, MLP_HALF = {"halves_forward", "attention_half_forward"}, {"halves_forward", "mlp_half_forward"}
ALL_KERNELS = LEAF_KERNELS - {"rope"} | ATTENTION_HALF | MLP_HALF


def snapshot(model):
    """Every attribute of every module, of their classes and of the modeling file, by identity."""
    owners = [*model.modules(), *map(type, model.modules()), inspect.getmodule(model), transformers.PreTrainedModel]
    return [{name: id(value) for name, value in vars(owner).items()} for owner in owners], model.config.to_dict()


def test_import_loads_neither_torch_nor_transformers():
    code = (
        "import sys, fusedlm; assert fusedlm.is_transformers_version_in_range('4'); "
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_every_public_name_resolves():
    assert all(getattr(fusedlm, name) for name in fusedlm.__all__)
    assert set(fusedlm.__all__) == {name for name in dir(fusedlm) if not name.startswith("_")}
    with pytest.raises(AttributeError, match="patch_modle"):
        fusedlm.patch_modle  # noqa: B018


def test_a_patched_model_looks_the_same():
    model = build("llama")

    def appearance():
        signatures = [inspect.signature(module.forward) for module in model.modules()]
        weights = {name: (id(weight), weight._version) for name, weight in model.named_parameters()}
        return repr(model), signatures, weights, list(model.state_dict()), model.config.to_dict()

    before, random_state = appearance(), torch.get_rng_state()
    assert fusedlm.patch_model(model) is model
    assert appearance() == before
    assert torch.equal(torch.get_rng_state(), random_state)
    assert model.forward.__self__ is model
    assert inspect.signature(model.forward.__func__) == inspect.signature(type(model).forward)


def test_another_model_with_the_same_config_is_untouched():
    other, batch = build("llama"), padded()
    before = step(other, batch)
    patched = fusedlm.patch_model(type(other)(other.config))
    assert kernels_run(patched) == ALL_KERNELS
    assert not kernels_run(other)
    assert all(torch.equal(value, before[name]) for name, value in step(other, batch).items())


def test_an_activation_that_all_of_transformers_shares_is_untouched():
    config = transformers.XLMConfig(vocab_size=64, emb_dim=32, n_layers=1, n_heads=2)
    model = fusedlm.patch_model(transformers.XLMWithLMHeadModel(config))
    assert any(module is transformers.activations.gelu for module in model.modules())
    assert "forward" not in vars(transformers.activations.gelu)
    assert "other models call too" in str(fusedlm.report(model))
    fusedlm.unpatch_model(model)


def test_unpatching_restores_everything():
    model, batch = build("llama"), padded()
    results = step(model, batch)
    before = snapshot(model)
    fusedlm.patch_model(fusedlm.patch_model(model))
    step(model, batch)
    assert fusedlm.unpatch_model(model) is model
    assert snapshot(model) == before
    assert all(torch.equal(value, results[name]) for name, value in step(model, batch).items())
    assert str(fusedlm.report(model)) == "LlamaForCausalLM is not patched"


def test_patching_again_replaces_the_switches():
    model = fusedlm.patch_model(build("llama"), rope=False)
    assert kernels_run(fusedlm.patch_model(model, rms_norm=False)) == LEAF_KERNELS - {"norm_forward"}


@pytest.mark.usefixtures("monkey_patches")
def test_the_call_that_verl_makes():
    model = build("llama")
    with pytest.raises(ValueError, match="return_log_probs=True"):
        fusedlm.apply_monkey_patch(model=model, use_fused_kernels=True)
    with pytest.raises(TypeError, match="not both"):
        fusedlm.apply_monkey_patch(model.config, model=model)
    assert not kernels_run(model)
    unused = {"use_fused_kernels": False, "fused_kernels_backend": None, "use_tiled_mlp": False, "tiled_mlp_shards": 4}
    fusedlm.apply_monkey_patch(model=model, ulysses_sp_size=1, use_remove_padding=True, **unused)
    assert kernels_run(model) == ALL_KERNELS


def test_a_patch_that_fails_leaves_the_model_as_it_was(monkeypatch):
    def fail_on_the_last_module(module, switches):
        if module is model.lm_head:
            raise MemoryError

    model = build("llama")
    before = snapshot(model)
    monkeypatch.setattr(patching_model, "_PLANNERS", (*patching_model._PLANNERS, fail_on_the_last_module))
    with pytest.raises(MemoryError):
        fusedlm.patch_model(model)
    assert snapshot(model) == before


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))], ids=["copy", "pickle"]
)
def test_a_copy_is_patched_and_independent(clone):
    stock, original = stock_and_fused(build("llama"))
    twin, batch = clone(original), padded()
    with torch.no_grad():
        for parameter in original.parameters():
            parameter.zero_()
    assert_same(step(twin, batch), step(stock, batch))
    assert kernels_run(twin) == ALL_KERNELS
    assert not kernels_run(fusedlm.unpatch_model(twin))
    assert kernels_run(original) == ALL_KERNELS


@pytest.mark.parametrize("clone", [lambda model: model, copy.deepcopy], ids=["original", "copy"])
def test_deleting_a_model_frees_it_without_the_garbage_collector(clone, request):
    fusedlm.patch_model(build("llama"))(**padded())  # what a first call imports may keep its frames alive
    gc.disable()
    request.addfinalizer(gc.enable)
    model = clone(fusedlm.patch_model(build("llama")))
    step(model, padded())
    weights, forward = [weakref.ref(weight) for weight in model.parameters()], model.forward
    batch = plain()
    expected = model(**batch).loss.item()
    del model
    assert forward(**batch).loss.item() == expected
    del forward
    assert all(weight() is None for weight in weights)


def test_a_saved_checkpoint_is_the_stock_one(tmp_path):
    model = build("llama")
    model.save_pretrained(tmp_path / "stock")
    fusedlm.patch_model(model).save_pretrained(tmp_path / "fused")
    stock, fused = (
        {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in ("stock", "fused")
    )
    assert stock == fused


def test_the_patch_outlasts_changes_of_mode(tmp_path):
    """On each one, a loaded model resets the forward of every module that the hub may have a kernel for."""
    build("llama").save_pretrained(tmp_path)
    model = copy.deepcopy(fusedlm.AutoFusedForCausalLM.from_pretrained(tmp_path))
    for training in (True, False):
        assert kernels_run(model.train(training)) == ALL_KERNELS
    model.use_kernels = False
    assert kernels_run(model) == ALL_KERNELS


def test_a_hub_kernel_gives_way_and_is_put_back():
    model = build("llama")
    modules = [module for module in model.modules() if type(module).__name__ in ("LlamaRMSNorm", "SiLUActivation")]
    for module in modules:  # as the `kernels` package leaves them
        module.forward, module._kernel_repo = types.MethodType(lambda self, x: x, module), "a repository"
    kernels = [module.forward for module in modules]
    assert kernels_run(fusedlm.patch_model(model)) == ALL_KERNELS
    fusedlm.unpatch_model(model)
    assert [module.forward for module in modules] == kernels


def test_a_patch_that_other_code_removed_is_reported_and_can_be_renewed():
    model = fusedlm.patch_model(build("llama"))
    del model.model.norm.forward
    assert fusedlm.report(model).declined == {"rms_norm": {"other code has removed the patch"}}
    assert not fusedlm.report(fusedlm.patch_model(model)).declined


def test_data_parallel_replicas_use_their_own_weights():
    def replicate(module):
        """What nn.DataParallel does, which itself needs a GPU. Each replica's weights are halved."""
        replica = module._replicate_for_data_parallel()
        replica._modules = {name: replicate(child) for name, child in module._modules.items()}
        for name, parameter in module._parameters.items():
            setattr(replica, name, None if parameter is None else parameter / 2)
        return replica

    stock, fused = stock_and_fused(build("llama"))
    batch = plain()
    assert_same(replicate(fused)(**batch).loss, replicate(stock)(**batch).loss)
    assert kernels_run(replicate(fused)) == ALL_KERNELS


@pytest.mark.usefixtures("monkey_patches")
class TestMonkeyPatch:
    def test_covers_models_built_before_and_after_and_is_undone(self):
        earlier, other_type = build("llama"), build("qwen2")
        before = snapshot(earlier)
        assert fusedlm.apply_monkey_patch(transformers.LlamaConfig(), verbose=False) is True
        assert fusedlm.apply_monkey_patch(earlier.config, verbose=False) is True
        later = build("llama")
        assert kernels_run(earlier) == kernels_run(later) == kernels_run(copy.deepcopy(later)) == ALL_KERNELS
        assert not kernels_run(other_type) | kernels_run(build("qwen2"))

        fusedlm.remove_monkey_patch()
        assert not kernels_run(earlier) | kernels_run(later) | kernels_run(build("llama"))
        assert snapshot(earlier) == before

    def test_no_config_covers_every_type_and_is_undone(self, capsys):
        stock = dict(vars(transformers.PreTrainedModel))
        earlier, by_hand = build("gpt2"), fusedlm.patch_model(build("llama"), fuse_layers=False)
        before = snapshot(earlier)
        assert fusedlm.apply_monkey_patch() is True
        assert len(capsys.readouterr().out.splitlines()) == 1
        later = build("qwen2")
        assert kernels_run(earlier) | {"rope_tables"} == kernels_run(later) == ALL_KERNELS
        assert kernels_run(by_hand) == LEAF_KERNELS

        fusedlm.remove_monkey_patch(later.config)
        assert not kernels_run(later) | kernels_run(build("qwen2"))
        assert kernels_run(earlier) and kernels_run(build("llama")) == ALL_KERNELS
        fusedlm.remove_monkey_patch()
        assert not kernels_run(earlier) | kernels_run(build("llama")) and kernels_run(by_hand)
        assert snapshot(earlier) == before and vars(transformers.PreTrainedModel) == stock

    @pytest.mark.filterwarnings("error")
    def test_no_config_leaves_a_model_with_nothing_to_fuse_alone(self):
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
        earlier = transformers.ResNetModel(config)
        names = [set(vars(module)) for module in earlier.modules()]
        fusedlm.apply_monkey_patch(verbose=False)
        for model in (earlier, transformers.ResNetModel(config)):
            assert [set(vars(module)) for module in model.modules()] == names

    def test_a_model_loaded_afterwards_has_stock_results(self, tmp_path):
        model, batch = build("gpt2"), padded()
        model.save_pretrained(tmp_path)
        expected = step(model, batch)
        fusedlm.apply_monkey_patch(model.config, verbose=False)
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        assert kernels_run(loaded) == ALL_KERNELS - {"rope_tables"}
        assert_same(step(loaded, batch), expected)

    def test_the_same_seed_gives_the_same_weights(self):
        config = transformers.LlamaConfig(**SMALL)
        torch.manual_seed(1)
        fusedlm.apply_monkey_patch(config, verbose=False)
        fused = transformers.LlamaForCausalLM(config)
        fusedlm.remove_monkey_patch()
        torch.manual_seed(1)
        assert torch.equal(fused.lm_head.weight, transformers.LlamaForCausalLM(config).lm_head.weight)

    def test_removing_one_type_leaves_the_others_and_patch_models_own(self):
        llama, qwen2, by_hand = build("llama"), build("qwen2"), fusedlm.patch_model(build("llama"), rope=False)
        fusedlm.apply_monkey_patch(llama, verbose=False)
        fusedlm.apply_monkey_patch(types.SimpleNamespace(model_type="qwen2"), verbose=False, swiglu=False)
        assert kernels_run(llama) == ALL_KERNELS
        fusedlm.remove_monkey_patch(llama.config)
        assert not kernels_run(llama)
        assert (
            kernels_run(qwen2)
            == kernels_run(build("qwen2"))
            == ALL_KERNELS - {"activation_forward", "mlp_half_forward"}
        )
        assert kernels_run(by_hand) == LEAF_KERNELS - {"rope", "rope_tables"} | MLP_HALF

    def test_a_config_of_a_derived_class_names_its_type(self):
        class Derived(transformers.LlamaConfig):
            pass

        fusedlm.apply_monkey_patch(Derived(), verbose=False)
        assert kernels_run(build("llama")) == ALL_KERNELS

    def test_prints_one_line_when_verbose(self, capsys):
        config = transformers.LlamaConfig(**SMALL)
        before = dict(vars(config))
        fusedlm.apply_monkey_patch(config)
        (line,) = capsys.readouterr().out.splitlines()
        assert "llama" in line and "attention" in line
        assert vars(config) == before

    @pytest.mark.parametrize(
        ("arguments", "error", "message"),
        [
            ((transformers.ResNetConfig(),), NotImplementedError, "nothing to fuse in the model type 'resnet'"),
            ((types.SimpleNamespace(model_type="mine"),), NotImplementedError, "no model of type 'mine'"),
            (("llama",), TypeError, "model_type"),
            ((transformers.LlamaConfig(), 2), TypeError, "verbose"),
        ],
    )
    def test_bad_arguments(self, arguments, error, message):
        post_init = transformers.PreTrainedModel.post_init
        with pytest.raises(error, match=message):
            fusedlm.apply_monkey_patch(*arguments)
        assert transformers.PreTrainedModel.post_init is post_init


@pytest.mark.parametrize(
    ("switches", "error", "message"),
    [
        ({"rmsnorm": True}, TypeError, "Did you mean 'rms_norm'"),
        ({"zzz": True}, TypeError, "The switches are attention"),
        ({"rope": "no"}, TypeError, "True or False"),
        ({"ulysses_sp_size": True}, TypeError, "must be an int"),
        ({"ulysses_sp_size": 0}, ValueError, "at least 1"),
        ({"ulysses_sp_size": 3}, ValueError, "4 attention heads cannot be split among 3 ranks"),
    ],
)
def test_bad_switches(switches, error, message):
    model = build("llama")
    with pytest.raises(error, match=message):
        fusedlm.patch_model(model, **switches)
    assert not kernels_run(model)


def test_what_is_not_a_model_or_has_nothing_to_fuse():
    for function in (fusedlm.patch_model, fusedlm.unpatch_model, fusedlm.report):
        with pytest.raises(TypeError, match="not LlamaConfig"):
            function(transformers.LlamaConfig())
    with pytest.raises(NotImplementedError, match="nothing to fuse in Linear"):
        fusedlm.patch_model(nn.Linear(2, 2))


class TestVersions:
    @pytest.fixture
    def pretend(self, monkeypatch):
        monkeypatch.setattr(versions, "_warned_about", set())
        return lambda release: monkeypatch.setattr(versions, "_installed", lambda: versions.Version(release))

    def test_the_range_is_inclusive_and_may_be_open(self, pretend):
        pretend("4.47.1")
        in_range = fusedlm.is_transformers_version_in_range
        assert in_range() and in_range("4.47.1", "4.47.1") and in_range("4.9") and in_range(max_version="5")
        assert not in_range("4.47.2") and not in_range("4.45.0", "4.47.0")

    @pytest.mark.parametrize("release", ["4.44.2", "6.0.0.dev0"])
    def test_an_unsupported_release_is_refused(self, release, pretend):
        pretend(release)
        for attempt in (fusedlm.patch_model, fusedlm.apply_monkey_patch, fusedlm.AutoFusedForCausalLM.from_config):
            with pytest.raises(AssertionError, match=f"transformers>=4.45,<6, but {release}"):
                attempt(None)

    def test_a_newer_minor_warns_once(self, pretend):
        pretend("5.999.0")
        with pytest.warns(UserWarning, match="5.999.0") as caught:
            model = fusedlm.patch_model(fusedlm.patch_model(nn.LayerNorm(8)))
        assert len(caught) == 1
        assert fusedlm.report(model).fused == {"layer_norm": 1}


class TestAuto:
    def test_from_pretrained_takes_both_kinds_of_argument(self, tmp_path):
        build("llama").save_pretrained(tmp_path)
        model, loading = fusedlm.AutoFusedForCausalLM.from_pretrained(
            tmp_path, dtype=torch.bfloat16, rms_norm_eps=0.5, output_loading_info=True, rope=False, geglu=False
        )
        assert type(model) is transformers.LlamaForCausalLM
        assert (model.dtype, model.config.rms_norm_eps, len(loading["missing_keys"])) == (torch.bfloat16, 0.5, 0)
        assert kernels_run(model) == LEAF_KERNELS - {"rope", "rope_tables"} | MLP_HALF
        assert not kernels_run(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))

    def test_a_revision(self, tmp_path):
        repository = tmp_path / "models--someone--llama"  # as the Hub's cache holds it
        for layers, revision in enumerate(["main", "deeper"], 1):
            build("llama", num_hidden_layers=layers).save_pretrained(repository / "snapshots" / (str(layers) * 40))
            (repository / "refs").mkdir(exist_ok=True)
            (repository / "refs" / revision).write_text(str(layers) * 40)
        options = {"revision": "deeper", "cache_dir": tmp_path, "local_files_only": True}
        model = fusedlm.AutoFusedForCausalLM.from_pretrained("someone/llama", **options)
        assert fusedlm.report(model).fused["attention"] == 2

    def test_from_config(self):
        config = transformers.Qwen2Config(**SMALL)
        model = fusedlm.AutoFusedForCausalLM.from_config(config, attn_implementation="eager", fuse_layers=False)
        assert kernels_run(model) == LEAF_KERNELS
        with pytest.raises(TypeError, match="Did you mean the switch 'swiglu'"):
            fusedlm.AutoFusedForCausalLM.from_config(config, swigloo=False)

    def test_a_model_with_nothing_to_fuse_loads_with_a_warning(self):
        class BigramConfig(transformers.PretrainedConfig):
            model_type = "fusedlm_test_bigram"

        class Bigram(transformers.PreTrainedModel):
            config_class = BigramConfig

        transformers.AutoModelForCausalLM.register(BigramConfig, Bigram)
        with pytest.warns(fusedlm.FallbackWarning, match="nothing to fuse in Bigram"):
            assert type(fusedlm.AutoFusedForCausalLM.from_config(BigramConfig())) is Bigram
