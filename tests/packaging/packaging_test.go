// Package packaging installs Verbena as its users do, outside the checkout.
package packaging

import (
	"debug/elf"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"testing"

	"github.com/verbena-rdma/verbena/internal/testing/must"
)

const (
	module   = "github.com/verbena-rdma/verbena"
	version  = "v0.0.1"
	checkout = "../.."
)

func run(t *testing.T, dir, program string, args ...string) string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), program, args...)
	var stderr strings.Builder
	cmd.Dir, cmd.Stderr = dir, &stderr
	output, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s %q: %v\n%s%s", program, args, err, output, stderr.String())
	}
	return string(output)
}

func rpcpingRuns(t *testing.T, binary string) {
	t.Helper()
	elsewhere := t.TempDir()
	if said := run(t, elsewhere, binary, "version"); !strings.Contains(said, version) {
		t.Errorf("version: %q", said)
	}
	var result struct{ Calls, Errors int }
	output := run(t, elsewhere, binary, "--count", "100", "--json")
	if must.OK(t, json.Unmarshal([]byte(output), &result)); result.Calls != 100 || result.Errors != 0 {
		t.Errorf("self-test: %s", output)
	}
}

func TestReleaseArchives(t *testing.T) {
	dir := t.TempDir()
	run(t, checkout, "scripts/release", version, dir)
	run(t, dir, "sha256sum", "--check", "verbena-"+version+".sha256")
	for arch, machine := range map[string]elf.Machine{"amd64": elf.EM_X86_64, "arm64": elf.EM_AARCH64} {
		name := "verbena-" + version + "-linux-" + arch
		run(t, dir, "tar", "-xzf", name+".tar.gz")
		for _, file := range []string{"LICENSE", "README.md", "docs/testing.md", "third-party/golang.org/x/sys/LICENSE"} {
			if _, err := os.Stat(filepath.Join(dir, name, file)); err != nil {
				t.Error(err)
			}
		}
		for _, command := range []string{"rpcping", "nfscp"} {
			binary, err := elf.Open(filepath.Join(dir, name, command))
			must.OK(t, err)
			if binary.Machine != machine || binary.Section(".interp") != nil {
				t.Errorf("%s for %s is for %v, or is not static", command, arch, binary.Machine)
			}
			must.OK(t, binary.Close())
		}
	}
	native := filepath.Join(dir, "verbena-"+version+"-linux-"+runtime.GOARCH)
	rpcpingRuns(t, filepath.Join(native, "rpcping"))
	if help := run(t, dir, filepath.Join(native, "nfscp"), "--help"); !strings.Contains(help, "nfs://") {
		t.Errorf("nfscp's help: %q", help)
	}
}

// publish puts the working tree in a new git repository, and makes the go
// command fetch the module from there.
func publish(t *testing.T) {
	t.Helper()
	repository := t.TempDir()
	tree, err := filepath.Abs(checkout)
	must.OK(t, err)
	// The user's own configuration could sign commits, or rewrite the URL.
	t.Setenv("GIT_CONFIG_GLOBAL", filepath.Join(t.TempDir(), "gitconfig"))
	t.Setenv("GIT_ALLOW_PROTOCOL", "file")
	run(t, repository, "git", "init", "--quiet", "--bare")
	git := func(args ...string) {
		run(t, tree, "git", append([]string{"--git-dir", repository, "--work-tree", tree}, args...)...)
	}
	git("add", ".")
	git("-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "--quiet", "--message", "Publish")
	git("tag", version)
	git("config", "--global", "url.file://"+repository+".insteadOf", "https://"+module)
	t.Setenv("GOPRIVATE", module)

	// The made-up version must stay out of the user's module cache, which serves
	// as the first proxy for everything else.
	settings := strings.Fields(run(t, ".", "go", "env", "GOMODCACHE", "GOPROXY"))
	t.Setenv("GOPROXY", "file://"+settings[0]+"/cache/download,"+settings[1])
	t.Setenv("GONOPROXY", module)
	t.Setenv("GOSUMDB", "off")
	t.Setenv("GOMODCACHE", t.TempDir())
	// These are the release's flags, so the compiler's cache serves both.
	t.Setenv("GOFLAGS", "-modcacherw -trimpath")
	t.Setenv("CGO_ENABLED", "0")
}

// firstBlock returns the first block of code in one language in docs/testing.md.
func firstBlock(t *testing.T, language string) string {
	t.Helper()
	page, err := os.ReadFile(checkout + "/docs/testing.md")
	must.OK(t, err)
	_, section, _ := strings.Cut(string(page), "\n## Test your own code\n")
	_, rest, _ := strings.Cut(section, "```"+language+"\n")
	block, _, ok := strings.Cut(rest, "```")
	if !ok {
		t.Fatalf("docs/testing.md shows no %s", language)
	}
	return block
}

// codeFile matches a block of Go whose first line is a comment with its file's name.
var codeFile = regexp.MustCompile("(?s)```go\n// (\\w+\\.go)\n(.*?)```")

// moduleOf makes a module of the files that a page shows.
func moduleOf(t *testing.T, page string) (dir string) {
	t.Helper()
	dir = t.TempDir()
	for _, file := range codeFile.FindAllSubmatch(must.Value(os.ReadFile(filepath.Join(checkout, page))), -1) {
		must.OK(t, os.WriteFile(filepath.Join(dir, string(file[1])), file[2], 0o644))
	}
	run(t, dir, "go", "mod", "init", "example.com/user")
	run(t, dir, "go", "mod", "tidy")
	return dir
}

// wantPasses skips where a guest could not start, which under CI fails the inner test.
func wantPasses(t *testing.T, output, test string, devices int) {
	t.Helper()
	if strings.Contains(output, "--- SKIP: "+test+"/") && os.Getenv("CI") == "" {
		t.Skipf("%q", output)
	}
	if strings.Count(output, "--- PASS: "+test+"/") != devices {
		t.Errorf("want a pass on each device: %q", output)
	}
}

func TestFromGitURL(t *testing.T) {
	publish(t)
	t.Run("go install", func(t *testing.T) {
		bin := t.TempDir()
		t.Setenv("GOBIN", bin)
		run(t, bin, "go", "install", module+"/cmd/rpcping@latest")
		rpcpingRuns(t, filepath.Join(bin, "rpcping"))
	})
	t.Run("new module", func(t *testing.T) {
		dir := t.TempDir()
		must.OK(t, os.WriteFile(filepath.Join(dir, "device_test.go"), []byte(firstBlock(t, "go")), 0o644))
		run(t, dir, "go", "mod", "init", "example.com/user")
		var output string
		for command := range strings.Lines(firstBlock(t, "sh")) {
			if words := strings.Fields(command); words[0] == "go" {
				output = run(t, dir, "go", words[1:]...)
			}
		}
		wantPasses(t, output, "TestRegister", 2)
	})
	t.Run("README", func(t *testing.T) {
		if output := run(t, moduleOf(t, "README.md"), "go", "run", "."); output != "HELLO\n" {
			t.Errorf("the program printed %q", output)
		}
	})
	t.Run("tutorial", func(t *testing.T) {
		wantPasses(t, run(t, moduleOf(t, "docs/tutorial.md"), "go", "test", "-v"), "TestPutAndGet", 3)
	})
}
