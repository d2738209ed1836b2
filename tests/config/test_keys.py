import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpstrain.api.errors import InputError
from mpstrain.config import keys
from mpstrain.config.members import parse_sweeps
from mpstrain.config.registry import ALGORITHMS, TASKS
from mpstrain.config.request import Request, checked_values


def checked(*words, task="pendulum", algorithm="sac", simulator=None):
    return Request(task, algorithm, simulator, keys.parse_assignments(words)).check()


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
    value = checked(f"{key}={text}")[key]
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
        checked(*words)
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
        checked(**choice)


@given(
    st.sampled_from(list(keys.known_keys(ALGORITHMS["warpsac"].groups))),
    st.text(max_size=12) | st.from_regex(r"\[?[-0-9.e_,]{1,9}\]?", fullmatch=True),
)
def test_any_text_is_taken_or_refused_and_what_is_taken_reads_back(key, text):
    try:
        first = checked(f"{key}={text}", algorithm="warpsac")
    except InputError:
        return
    assert checked_values("pendulum", "warpsac", first) == first


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_recipe_is_valid_and_reaches_its_first_update(task, algorithm):
    values = checked_values(task, algorithm, TASKS[task].recipe.keys(algorithm))
    assert values["algo.learning_starts"] < values["algo.max_iterations"] / 10


@pytest.mark.parametrize("algorithm", ALGORITHMS.values(), ids=ALGORITHMS)
def test_without_torch_an_algorithms_keys_have_the_types_limits_and_defaults_that_its_own_file_declares(algorithm):
    def declared(model):
        return {name: node | {"description": ""} for name, node in model.model_json_schema()["properties"].items()}

    copied, own = algorithm.groups().algo.algo_params, algorithm.agent_class().PARAMS()
    assert (declared(type(copied)), dict(copied)) == (declared(type(own)), dict(own))


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("[[0,1],[2,3]],[[4,5],[6,7]]", ["[[0,1],[2,3]]", "[[4,5],[6,7]]"]),
        ("[1,[2]],3", ["[1,[2]]", "3"]),
        ('["a]","b"],c', ['["a]","b"]', "c"]),
    ],
)
def test_a_sweep_splits_only_at_the_outermost_commas(text, values):
    assert parse_sweeps([f"env.goals={text}"]) == [{"env.goals": value} for value in values]
