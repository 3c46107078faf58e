package guest

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// Program is something to compile: a Go package, or else C.
type Program struct {
	Package string   // an import path, or a folder
	C       []string // gcc's arguments, without -o
	Dir     string   // where to run the compiler
}

// path is the binary's place in a folder of binaries.
func (p Program) path() string {
	name := "a.out"
	if p.Package != "" {
		name = filepath.Base(filepath.Join(p.Dir, strings.TrimSuffix(p.Package, ".go")))
	}
	hash := sha256.Sum256(fmt.Appendf(nil, "%q", p))
	return filepath.Join("bin", fmt.Sprintf("%x", hash[:6]), name)
}

// Compile builds p on the host, once for each shared folder, and returns the
// binary's path in that folder. A Go binary is static.
func (p Program) Compile(ctx context.Context, shared string) (string, error) {
	binary := filepath.Join(shared, p.path())
	if err := os.MkdirAll(filepath.Dir(binary), 0o755); err != nil {
		return "", err
	}
	lock, err := lockFile(ctx, binary+".lock")
	if err != nil {
		return "", err
	}
	defer func() { _ = lock.Close() }()
	if _, err := os.Stat(binary); err == nil {
		return binary, nil
	}
	if p.Package != "" {
		_, err = outputWith(ctx, p.Dir, []string{"CGO_ENABLED=0"}, "go", "build", "-buildvcs=false", "-ldflags=-w", "-o", binary, "--", p.Package)
	} else {
		_, err = output(ctx, p.Dir, "gcc", append([]string{"-o", binary}, p.C...)...)
	}
	return binary, err
}

// Fetch is Compile for a process in the guest, where a compiler would take
// minutes. It has the host compile, and copies the binary into the guest's
// memory, where any user can run it.
func (p Program) Fetch(ctx context.Context) (string, error) {
	local := filepath.Join(scratch, p.path())
	if _, err := os.Stat(local); err == nil {
		return local, nil
	}
	if _, err := ask(ctx, request{Build: &p}); err != nil {
		return "", err
	}
	return local, install(filepath.Join(Shared, p.path()), local)
}

func install(source, target string) error {
	binary, err := os.ReadFile(source)
	if err != nil {
		return err
	}
	dir, partial := filepath.Dir(target), target+rand.Text()
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	return errors.Join(os.WriteFile(partial, binary, 0o755), os.Rename(partial, target))
}
