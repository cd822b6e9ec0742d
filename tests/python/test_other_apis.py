"""The `http` profile, judged by a client and a test suite that others wrote."""

import json
import os
import subprocess
import sys

import github
import github_mock
import pytest

from scripts import rig

# docs/other-apis.md gives the reason for each.
FAILING_REQUIRED = {
    "age-parse-dup-0",
    "age-parse-dup-0-twoline",
    "age-parse-dup-old",
    "age-parse-prefix-twoline",
    "headers-store-Transfer-Encoding",
    "stale-close-must-revalidate",
    "stale-close-no-cache",
    "stale-close-proxy-revalidate",
    "stale-close-s-maxage=2",
}
FAILING_OPTIMAL = {
    "conditional-lm-fresh-no-lm",
    "method-POST",
    "other-authorization-must-revalidate",
    "other-authorization-public",
    "other-authorization-smaxage",
    "other-cookie",
    "partial-store-partial-complete",
    "partial-store-partial-reuse-partial",
    "partial-store-partial-reuse-partial-absent",
    "partial-store-partial-reuse-partial-byterange",
    "partial-store-partial-reuse-partial-suffix",
    "vary-normalise-lang-select",
    "vary-normalise-space",
}


@pytest.mark.parametrize(
    ("prefix", "consumer", "auth"),
    [("", "default", github.Auth.Token(github_mock.TOKEN)), ("/as/bot", "bot", None)],
    ids=["its own token", "the daemon's token"],
)
def test_pygithub_pages_through_the_daemon_and_pays_once(binary, tmp_path, prefix, consumer, auth):
    clock = tmp_path / "clock"
    clock.write_text("+0")
    settings = {
        "RATIOND_UPSTREAM__PROFILE": "http",
        **({} if auth else {"RATIOND_UPSTREAM__TOKEN": github_mock.TOKEN}),
        "LD_PRELOAD": rig.shifted_clock(rig.TUESDAY)["LD_PRELOAD"],
        "FAKETIME_TIMESTAMP_FILE": str(clock),
        "FAKETIME_NO_CACHE": "1",
        "FAKETIME_DONT_FAKE_MONOTONIC": "1",
    }
    with github_mock.serve(issues=95) as api, rig.daemon(binary, api.url, settings) as daemon:

        def one_pass():
            """The statuses that the mock gave, and the quota that the client believes in."""
            api.calls.clear()
            client = github.Github(
                base_url=daemon.url + prefix, auth=auth, lazy=True, seconds_between_requests=0
            )
            issues = client.get_repo("octo/demo").get_issues()
            assert [issue.title for issue in issues] == api.titles
            assert all("rationd" in via for _, via in api.calls)
            quota = client.current_rate_limits.resources.core
            return [status for status, _ in api.calls], quota.remaining

        def let_entries_expire():
            api.clock_shift += 61
            clock.write_text(f"+{api.clock_shift}")

        assert one_pass() == ([200] * 4, 4996)
        assert one_pass() == ([], 4996)
        let_entries_expire()
        assert one_pass() == ([304] * 4, 4996)
        assert one_pass() == ([], 4996)
        api.titles[40] = "Changed"
        let_entries_expire()
        assert one_pass() == ([304, 200, 304, 304], 4995)

        # Every page was asked for under the consumer's name, which only the Link header carries.
        metrics = daemon.request("/metrics").body.decode().splitlines()
        assert f'rationd_consumer_requests_total{{consumer="{consumer}"}} 20' in metrics
        assert f'rationd_consumer_credits_spent_total{{consumer="{consumer}"}} 5' in metrics


def test_the_public_cache_suite_fails_exactly_the_known_tests(binary):
    output = subprocess.check_output(
        [sys.executable, "-m", "scripts.cache_suite"],
        cwd=rig.ROOT,
        env={**os.environ, "RATIOND_BIN": str(binary)},
    )
    required, optimal = (json.loads(output)[kind] for kind in ("required", "optimal"))
    assert (set(required["failed"]), len(required["passed"])) == (FAILING_REQUIRED, 148)
    assert (set(optimal["failed"]), len(optimal["passed"])) == (FAILING_OPTIMAL, 73)
