package guest

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/verbena-rdma/verbena/internal/emulator/guest/protocol"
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

// buildRequest asks the host to compile. The answer is a file in the shared
// folder, which is empty or holds the error.
type buildRequest struct {
	Program
	Answer string
}

func serveBuilds(ctx context.Context, requests *io.PipeReader, shared string) {
	for in := json.NewDecoder(requests); ; {
		var request buildRequest
		if err := in.Decode(&request); err != nil {
			_ = requests.CloseWithError(err)
			return
		}
		go func() {
			var failure []byte
			if _, err := request.Compile(ctx, shared); err != nil {
				failure = []byte(err.Error())
			}
			answer := filepath.Join(shared, filepath.Base(request.Answer))
			if os.WriteFile(answer+".partial", failure, 0o644) == nil {
				_ = os.Rename(answer+".partial", answer)
			}
		}()
	}
}

// Fetch is Compile for a process in the guest, where a compiler would take
// minutes. It has the host compile, and copies the binary into the guest's
// memory, where any user can run it.
func (p Program) Fetch(ctx context.Context) (string, error) {
	local := filepath.Join(scratch, p.path())
	if _, err := os.Stat(local); err == nil {
		return local, nil
	}
	request := buildRequest{p, rand.Text()}
	line, err := json.Marshal(request)
	if err != nil {
		return "", err
	}
	if err := os.WriteFile(protocol.Requests, line, 0); err != nil {
		return "", err
	}
	for ; ctx.Err() == nil; time.Sleep(50 * time.Millisecond) {
		switch failure, err := os.ReadFile(filepath.Join(Shared, request.Answer)); {
		case err != nil:
		case len(failure) > 0:
			return "", errors.New(string(failure))
		default:
			return local, install(filepath.Join(Shared, p.path()), local)
		}
	}
	return "", ctx.Err()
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
