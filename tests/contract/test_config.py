import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpstrain.algorithms.building import recipe
from mpstrain.contract.config import keys
from mpstrain.contract.config.registry import ALGORITHMS, TASKS
from mpstrain.contract.config.settings import TrainRequest, settings_model
from mpstrain.contract.report.errors import InputError


def config(*words, task="pendulum", algorithm="sac", simulator=None):
    built = TrainRequest(task, algorithm, simulator, keys.parse_assignments(words)).config()
    built.task_options()
    return built


@pytest.mark.parametrize(
    ("key", "text", "meant"),
    [
        ("algo.algo_params.learning_rate", "3e-4", 0.0003),
        ("algo.algo_params.learning_rate", "1", 1.0),
        ("algo.num_envs", "1_000", 1000),
        ("algo.num_envs", "1e3", 1000),
        ("algo.use_symmetry", "True", True),
        ("algo.use_symmetry", "no", False),
        ("training.cuda_process_sharing", "null", None),
        ("training.cuda_process_sharing", "MPS", "mps"),
        ("training.log_dir", "007", "007"),
        ("training.log_dir", "no", "no"),
        ("training.devices", "1", [1]),
        ("algo.algo_params.actor_layers", "[64, 32]", [64, 32]),
    ],
)
def test_text_means_what_was_meant(key, text, meant):
    value = config(f"{key}={text}").values()[key]
    assert (value, type(value)) == (meant, type(meant))


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["algo.num_env=4"], "Did you mean algo.num_envs?"),
        (["seed=4"], "Did you mean algo.seed?"),
        (["algo.lr=1e-3"], "Did you mean algo.algo_params.learning_rate?"),
        (["algo.policy_frequency=2"], "Did you mean algo.algo_params.actor_every?"),
        (["algo.Batchsize=2"], "Did you mean algo.batch_size?"),
        (["algo.optimizer=adam"], "algo.optimizer. Under algo there are seed, num_envs,"),
        (["algo.algo_params.num_atoms=51"], "unknown key algo.algo_params.num_atoms"),
        (["env.model_file=x"], "no keys of its own"),
        (["algo.seed=1", "algo.seed=1"], "set twice"),
        (["algo.seed"], "Write key=value"),
        (["algo.num_envs=true"], "no true or false"),
        (["algo.num_envs=0"], "algo.num_envs cannot be 0"),
        (["algo.gamma=nan"], "algo.gamma cannot be"),
        (["training.cuda_process_sharing=auto"], "never falls back"),
        (["training.device=gpu"], "Apple's Metal, not CUDA MPS"),
        (["training.devices=[0,0]"], "named once"),
        (["training.devices=[true]"], "no true or false"),
        (["training.init_weights_only=true"], "no effect"),
        ([f"env.k{i}=1" for i in range(keys.MAX_KEYS + 1)], "the limit"),
    ],
)
def test_a_bad_key_or_value_is_named(words, said):
    with pytest.raises(InputError) as refusal:
        config(*words)
    assert said in refusal.value.message


@pytest.mark.parametrize(
    ("choice", "said"),
    [
        ({"task": "pendulm"}, "Did you mean pendulum"),
        ({"algorithm": "ppo"}, "sac, fastsac"),
        ({"simulator": "mjwarp"}, "Use torch"),
    ],
)
def test_a_bad_task_algorithm_or_simulator_is_named(choice, said):
    with pytest.raises(InputError, match=said):
        config(**choice)


@given(
    st.sampled_from(list(keys.known_keys(settings_model("warpsac")))),
    st.text(max_size=12) | st.from_regex(r"\[?[-0-9.e_,]{1,9}\]?", fullmatch=True),
)
def test_any_text_is_taken_or_refused_and_what_is_taken_reads_back(key, text):
    try:
        first = config(f"{key}={text}", algorithm="warpsac")
    except InputError:
        return
    assert TrainRequest("pendulum", "warpsac").config(first.values()) == first


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_recipe_is_valid_and_reaches_its_first_update(task, algorithm):
    for gpu in (False, True):
        algo = TrainRequest(task, algorithm).config(recipe(task, algorithm, "mjwarp", gpu=gpu)).algo
        assert algo.learning_starts < algo.max_iterations / 10
