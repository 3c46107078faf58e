// Package layers holds the main module to its architecture.
package layers

import (
	"bytes"
	"encoding/json"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
)

const module = "github.com/verbena-rdma/verbena/"

// rows lists the layers from the bottom. A package may reach only lower rows,
// also by way of the small internal packages that have no row.
var rows = [][]string{
	{"internal/sys", "internal/abi"},
	{"ioctl", "rdmanl", "oncrpc", "uverbs/work"},
	{"internal/provider/rxe", "internal/provider/mlx5"},
	{"uverbs"},
	{"frwr", "rdmacm"},
	{"rpcrdma", "rdmanet"},
	{"nfs4"},
	{"rdmatest"},
	{"cmd/rpcping", "cmd/nfscp", "cmd/rxeguest"},
}

// libraries are the only outside code that the library packages import.
var libraries = []string{"golang.org/x/sys/", "github.com/mdlayher/netlink", "github.com/vishvananda/netlink"}

func rowOf(name string) int {
	return slices.IndexFunc(rows, func(row []string) bool { return slices.Contains(row, name) })
}

type goPackage struct {
	ImportPath, Name        string
	Imports, Deps, CgoFiles []string
}

// reaches lists the packages of this module that p needs, directly or not.
func (p goPackage) reaches() (names []string) {
	for _, path := range p.Deps {
		if name, ours := strings.CutPrefix(path, module); ours {
			names = append(names, name)
		}
	}
	return names
}

func load(t *testing.T) map[string]goPackage {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), "go", "list", "-json=ImportPath,Name,Imports,Deps,CgoFiles", "./...")
	cmd.Dir, cmd.Env, cmd.Stderr = "../..", append(os.Environ(), "GOOS=linux", "CGO_ENABLED=1"), t.Output()
	output, err := cmd.Output()
	if err != nil {
		t.Fatal(err)
	}
	packages := map[string]goPackage{}
	for in := json.NewDecoder(bytes.NewReader(output)); in.More(); {
		var p goPackage
		if err := in.Decode(&p); err != nil {
			t.Fatal(err)
		}
		packages[strings.TrimPrefix(p.ImportPath, module)] = p
	}
	return packages
}

func TestPackagesReachOnlyLowerRows(t *testing.T) {
	packages := load(t)
	for _, name := range slices.Concat(rows...) {
		if _, ok := packages[name]; !ok {
			t.Errorf("%s has a row, but is not a package", name)
		}
		for _, dependency := range packages[name].reaches() {
			if rowOf(dependency) >= rowOf(name) {
				t.Errorf("%s reaches %s, which is not below it", name, dependency)
			}
		}
	}
	for name, p := range packages {
		if rowOf(name) < 0 && !strings.Contains("/"+name, "/internal/") && !strings.HasPrefix(name, "examples/") && p.Name != "main" {
			t.Errorf("the public package %s needs a row", name)
		}
	}
}

func TestLibraryImportsLittleOutsideCode(t *testing.T) {
	packages := load(t)
	for _, name := range slices.Concat(rows[:len(rows)-1]...) {
		for _, part := range append(packages[name].reaches(), name) {
			for _, path := range packages[part].Imports {
				host, _, _ := strings.Cut(path, "/")
				allowed := slices.ContainsFunc(libraries, func(prefix string) bool { return strings.HasPrefix(path, prefix) })
				if strings.Contains(host, ".") && !strings.HasPrefix(path, module) && !allowed {
					t.Errorf("%s imports %s, by way of %s", name, path, part)
				}
			}
		}
	}
}

func TestNoCgo(t *testing.T) {
	for name, p := range load(t) {
		if len(p.CgoFiles) > 0 {
			t.Errorf("%s uses cgo in %v", name, p.CgoFiles)
		}
	}
}

// Nothing may fall back to an emulator.
func TestOnlyTestsAndCommandsReachTheEmulators(t *testing.T) {
	packages := load(t)
	for _, name := range slices.Concat(rows...) {
		for _, dependency := range packages[name].reaches() {
			if strings.HasPrefix(dependency, "internal/emulator/") && !slices.Contains([]string{"rdmatest", "cmd/rpcping", "cmd/rxeguest"}, name) {
				t.Errorf("%s reaches %s", name, dependency)
			}
		}
	}
}

// The adapter checks the provider only as long as the two share no code.
func TestTheAdapterStandsApart(t *testing.T) {
	packages := load(t)
	for _, name := range []string{"internal/emulator/sim", "internal/emulator/card"} {
		if !slices.Contains(packages[name].reaches(), "internal/emulator/connectx") {
			t.Errorf("%s is not built on the one model of the adapter", name)
		}
		for _, dependency := range packages[name].reaches() {
			if rowOf(dependency) > 0 || strings.HasPrefix(dependency, "internal/provider") {
				t.Errorf("%s shares %s with the code that it checks", name, dependency)
			}
		}
	}
}
