import pytest

from layerproof.cli.flags import ValidateFlags
from layerproof.core.errors import UsageError
from layerproof.core.stages import Stage
from layerproof.settings import Settings, load_settings
from layerproof.settings.loading import PROFILE_NAMES


@pytest.fixture
def config(tmp_path):
    def write(text, encoding="utf-8"):
        path = tmp_path / "my [config].yaml"
        path.write_bytes(text.encode(encoding))
        return str(path)

    return write


def test_flags_win_over_the_file_and_the_file_over_defaults(config):
    file = config("generation: {max_new_tokens: 5, prompts: [a]}\nkeep_going: true")
    settings = ValidateFlags(config=file, max_new_tokens=7).settings()

    assert (settings.generation.max_new_tokens, settings.generation.prompts, settings.keep_going) == (7, ["a"], True)
    assert settings.device == Settings().device


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_people_save_them(config, encoding):
    text = "device: CPU\r\nmax_vram_gb: 4GB\r\nstages: MLA, Flex\r\ntargets: [vLLM:H100:TP2]\r\nquality:\r\n"
    settings = load_settings(config(text + "kernels: {timeout_seconds: 1e-3}\r\n", encoding))

    assert (settings.device, settings.max_vram_gb, settings.stages) == ("cpu", 4, [Stage.MLA, Stage.FLEX])
    assert (str(settings.targets[0]), settings.kernels.timeout_seconds) == ("vllm:h100:tp2", 0.001)


def test_a_card_has_the_rules_of_the_one_that_it_is_like():
    targets = Settings(targets="vllm:H200:tp8,sglang:gb300").targets
    assert list(map(str, targets)) == ["vllm:h100:tp8", "sglang:b200:tp1"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("generation: {max_new_token: 3}", "generation: unknown key 'max_new_token'. Did you mean 'max_new_tokens'"),
        ("rules: {nan-blok-scale: ignore}", "Did you mean 'nan-block-scale'"),
        ("rules: {missing-mtp: off}", "rules.missing-mtp: Input should be 'ignore'"),
        ("device: gpu", "not auto, cpu, cuda or cuda:N"),
        ("targets: [vllm]", "ENGINE:GPU"),
        ("stages: []", "stages"),
        ("max_vram_gb: .nan", "max_vram_gb"),
        ("device: cpu\ndevice: cuda", "'device' is given twice"),
        ("- a list", "key: value"),
        ("a: [", "not valid YAML"),
        ("revision: 2024-13-01", "not valid YAML: month must be in"),
        ("source: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(config, text, words):
    with pytest.raises(UsageError, match=words):
        load_settings(config(text))


def test_a_tilde_before_no_users_name_is_part_of_the_path():
    assert Settings(out="~nobody-of-this-name/report").out.parts[-2:] == ("~nobody-of-this-name", "report")
    with pytest.raises(UsageError, match="neither a file nor a profile"):
        load_settings("~nobody-of-this-name/config.yaml")


@pytest.mark.parametrize("name", PROFILE_NAMES)
def test_profiles_load_and_survive_a_trip_through_json(name):
    settings = load_settings(name.upper())
    assert Settings.model_validate_json(settings.model_dump_json()) == settings


def test_an_unknown_profile_names_the_nearest():
    with pytest.raises(UsageError, match="Did you mean 'nightly'"):
        load_settings("nightlie")


def test_a_heading_with_nothing_under_it_is_empty(tmp_path):
    (tmp_path / "config.yaml").write_text("rules:\n  # dead-expert: ignore\ntargets:\nquality:\n")
    assert load_settings(tmp_path / "config.yaml") == load_settings()
