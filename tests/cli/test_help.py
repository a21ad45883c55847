import subprocess
import sys

import pytest

from clipmini.config.help import COMMON_OPTIONS
from clipmini.config.parser import get_parser


@pytest.mark.parametrize("command", COMMON_OPTIONS)
def test_short_help_lists_only_existing_options(command):
    attention_mask = {option for action in get_parser(command)._actions for option in action.option_strings}
    assert {option.split()[0] for option in COMMON_OPTIONS[command]} <= attention_mask


def test_short_help_does_not_import_torch(run_cli, capsys):
    program = "import sys; sys.modules['torch'] = None; import clipmini.cli; clipmini.cli.main(['fit', '--help'])"
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert "--help-all" in output
    assert len(output.splitlines()) < 25
    with pytest.raises(SystemExit):
        run_cli("fit", "--help-all")
    assert "--model.optimizer.muon_lr_scale" in capsys.readouterr().out
