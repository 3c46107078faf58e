// Package api compares the public API with the recorded one, so that each change is a decision.
package api

import (
	"flag"
	"fmt"
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"maps"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/verbena-rdma/verbena/internal/testing/must"
)

const (
	module = "github.com/verbena-rdma/verbena/"
	record = "api.txt"
)

var update = flag.Bool("update", false, "write the present API to "+record)

func TestTheAPIIsAsRecorded(t *testing.T) {
	var now []string
	for _, p := range publicPackages(t) {
		for _, name := range p.Scope().Names() {
			if token.IsExported(name) {
				now = append(now, describe(p.Scope().Lookup(name))...)
			}
		}
	}
	if *update {
		must.OK(t, os.WriteFile(record, []byte(strings.Join(now, "")), 0o644))
	}
	recorded := slices.Collect(strings.Lines(string(must.Value(os.ReadFile(record)))))
	if diff := cmp.Diff(recorded, now); diff != "" {
		t.Errorf("the API has changed (-recorded +now). If that is meant, run `go test ./api -update`, and give any upgrade step in CHANGELOG.md.\n%s", diff)
	}
}

func publicPackages(t *testing.T) (public []*types.Package) {
	cmd := exec.CommandContext(t.Context(), "go", "list", "-export", "-deps", "-f", `{{if ne .Name "main"}}{{.ImportPath}} {{.Export}}{{end}}`, "./...")
	cmd.Dir, cmd.Env, cmd.Stderr = "../..", append(os.Environ(), "GOOS=linux"), t.Output()
	exports := map[string]string{}
	for line := range strings.Lines(string(must.Value(cmd.Output()))) {
		path, file, _ := strings.Cut(strings.TrimSpace(line), " ")
		exports[path] = file
	}
	compiled := importer.ForCompiler(token.NewFileSet(), "gc", func(path string) (io.ReadCloser, error) { return os.Open(exports[path]) })
	for _, path := range slices.Sorted(maps.Keys(exports)) {
		if strings.HasPrefix(path, module) && !strings.Contains(path, "/internal/") {
			public = append(public, must.Value(compiled.Import(path)))
		}
	}
	return public
}

// describe gives a line to the object, and one to each of its fields and methods.
func describe(object types.Object) (lines []string) {
	add := func(member, kind string) {
		lines = append(lines, fmt.Sprintf("%s.%s%s %s\n", object.Pkg().Name(), object.Name(), member, kind))
	}
	named, isNamed := object.Type().(*types.Named)
	if constant, ok := object.(*types.Const); ok {
		add("", text(object.Type())+" = "+constant.Val().ExactString())
	} else if name, ok := object.(*types.TypeName); !ok {
		add("", text(object.Type()))
	} else if name.IsAlias() || !isNamed {
		add("", "= "+text(types.Unalias(object.Type())))
	} else {
		describeType(named, add)
	}
	return lines
}

func describeType(named *types.Named, add func(member, kind string)) {
	var receiver types.Type = types.NewPointer(named)
	switch underlying := named.Underlying().(type) {
	case *types.Struct:
		add("", "struct")
		for field := range underlying.Fields() {
			if field.Exported() {
				add("."+field.Name(), text(field.Type()))
			}
		}
	case *types.Interface:
		add("", "interface")
		receiver = named
	default:
		add("", "type "+text(underlying))
	}
	for method := range types.NewMethodSet(receiver).Methods() {
		if method.Obj().Exported() {
			add("."+method.Obj().Name(), text(method.Type()))
		}
	}
}

func text(t types.Type) string { return types.TypeString(t, (*types.Package).Name) }
