# Shared by tests/run and .ci/run, which source it at the top of the checkout.
# shellcheck shell=bash

summary=()
failed=0

# stage NAME COMMAND... runs and times one stage. A failure does not stop the rest.
stage() {
	local name=$1 begin=$SECONDS result=ok
	shift
	printf '\n== %s\n' "$name"
	"$@" || { result=FAIL failed=1; }
	summary+=("$(printf '%-4s %4d s  %s' "$result" $((SECONDS - begin)) "$name")")
}

# finish prints how each stage went, and exits.
finish() {
	printf '\n'
	printf '%s\n' "${summary[@]}"
	printf '     %4d s  in all\n' "$SECONDS"
	exit "$failed"
}

# in_each_module COMMAND... runs a command at the top of every Go module.
in_each_module() {
	local file status=0
	while IFS= read -r -u 3 file; do
		(cd "$(dirname "$file")" && "$@") || status=1
	done 3< <(find . -name go.mod -not -path '*/testdata/*' -not -path './.*' | sort)
	return "$status"
}
