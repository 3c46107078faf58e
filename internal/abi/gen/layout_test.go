package main

import (
	"debug/dwarf"
	"go/ast"
	goconstant "go/constant"
	"go/importer"
	"go/parser"
	"go/token"
	"go/types"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"testing"
)

// The system's headers may be older or newer than those that package abi came
// from. Names are then added, and reserved fields get a use, but nothing moves.
const (
	leastFields    = 700
	leastConstants = 700
)

var countsItsEnum = regexp.MustCompile(`_(MAX|NUM_[A-Z]+|SUP_COMP_MASK)$`)

func systemHeaders(t *testing.T) *declarations {
	t.Helper()
	if _, err := exec.LookPath("cc"); runtime.GOOS != "linux" || err != nil && os.Getenv("CI") == "" {
		t.Skip("needs Linux, and a C compiler: apt-get install gcc linux-libc-dev")
	}
	found, err := compile("")
	if err != nil {
		t.Fatal(err)
	}
	return found
}

func generatedPackage(t *testing.T) *types.Scope {
	t.Helper()
	names, _ := filepath.Glob("../z*.go")
	positions := token.NewFileSet()
	var sources []*ast.File
	for _, name := range names {
		source, err := parser.ParseFile(positions, name, nil, 0)
		if err != nil {
			t.Fatal(err)
		}
		sources = append(sources, source)
	}
	checked, err := (&types.Config{Importer: importer.Default()}).Check("abi", positions, sources, nil)
	if err != nil {
		t.Fatal(err)
	}
	return checked.Scope()
}

// compareStruct returns the number of fields that both sides have.
func compareStruct(t *testing.T, sizes types.Sizes, goType *types.Struct, c *dwarf.StructType) (compared int) {
	fields := slices.Collect(goType.Fields())
	offsets := sizes.Offsetsof(fields)
	cFields := slices.DeleteFunc(slices.Clone(c.Field), func(f *dwarf.StructField) bool { return f.Type.Size() <= 0 })
	for _, cField := range cFields {
		name := fieldName(cField)
		i := slices.IndexFunc(fields, func(f *types.Var) bool { return f.Name() == name })
		if i < 0 || strings.Contains(name, "Reserved") {
			continue
		}
		compared++
		if offsets[i] != cField.ByteOffset || sizes.Sizeof(fields[i].Type()) != cField.Type.Size() {
			t.Errorf("%s.%s: Go has %d bytes at %d, C has %d at %d", c.StructName, name,
				sizes.Sizeof(fields[i].Type()), offsets[i], cField.Type.Size(), cField.ByteOffset)
		}
	}
	named := slices.DeleteFunc(fields, func(f *types.Var) bool { return f.Name() == "_" })
	if len(named) == len(cFields) && sizes.Sizeof(goType) != c.Size() {
		t.Errorf("%s: Go has %d bytes, C has %d", c.StructName, sizes.Sizeof(goType), c.Size())
	}
	return compared
}

func TestLayoutIsTheCCompilers(t *testing.T) {
	c, scope := systemHeaders(t), generatedPackage(t)
	for _, arch := range []string{"amd64", "arm64"} {
		compared := 0
		for _, cStruct := range c.structs {
			if declared := scope.Lookup(camelCase(cStruct.StructName)); declared != nil {
				compared += compareStruct(t, types.SizesFor("gc", arch), declared.Type().Underlying().(*types.Struct), cStruct)
			}
		}
		if compared < leastFields {
			t.Errorf("%s: compared only %d fields", arch, compared)
		}
	}
}

func TestConstantsAreTheCCompilers(t *testing.T) {
	c, scope := systemHeaders(t), generatedPackage(t)
	compared := 0
	for _, want := range append(slices.Concat(c.enums...), c.macros...) {
		declared, ok := scope.Lookup(want.name).(*types.Const)
		if !ok || countsItsEnum.MatchString(want.name) {
			continue
		}
		compared++
		if got, _ := goconstant.Int64Val(declared.Val()); got != want.value {
			t.Errorf("%s: Go has %d, C has %d", want.name, got, want.value)
		}
	}
	if compared < leastConstants {
		t.Errorf("compared only %d constants", compared)
	}
}
