package main

import (
	"context"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"go.uber.org/goleak"

	"github.com/verbena-rdma/verbena/internal/cli"
	"github.com/verbena-rdma/verbena/internal/testing/nfstest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// files maps paths to contents. A directory's path ends in a slash, and a local
// link's content is its target.
type files = map[string]string

var large = strings.Repeat("0123456789abcdefg", 20000)

// stage is a scripted server on the loopback interface, and an empty working directory.
type stage struct {
	*testing.T
	server *nfstest.Server
	url    string
	ctx    context.Context
	stdin  io.Reader
}

func newStage(t *testing.T, server *nfstest.Server, local files) *stage {
	t.Helper()
	t.Chdir(t.TempDir())
	s := &stage{T: t, server: server, url: "nfs://" + server.Listen(t), ctx: t.Context(), stdin: strings.NewReader("")}
	for path, content := range local {
		s.check(os.MkdirAll(filepath.Dir(path), 0o755))
		if !strings.HasSuffix(path, "/") {
			s.check(os.WriteFile(path, []byte(content), 0o644))
		}
	}
	return s
}

func (s *stage) check(err error) {
	s.Helper()
	if err != nil {
		s.Fatal(err)
	}
}

// run runs nfscp over TCP. At the start of an argument, @ stands for the server.
func (s *stage) run(args ...string) (status int, stdout, stderr string) {
	line := []string{"--tcp", "--reserved-port=false", "--block=16k"}
	for _, arg := range args {
		if path, remote := strings.CutPrefix(arg, "@"); remote {
			arg = s.url + path
		}
		line = append(line, arg)
	}
	var out, errs strings.Builder
	cmd := newCommand()
	cmd.SetArgs(line)
	cmd.SetIn(s.stdin)
	cmd.SetOut(&out)
	cmd.SetErr(&errs)
	return cli.Run(s.ctx, cmd), out.String(), strings.ReplaceAll(errs.String(), s.url, "@")
}

func (s *stage) succeeds(args ...string) string {
	s.Helper()
	status, stdout, stderr := s.run(args...)
	if status != 0 || stderr != "" {
		s.Fatalf("nfscp %q: status %d: %s", args, status, stderr)
	}
	return stdout
}

func (s *stage) fails(want string, args ...string) {
	s.Helper()
	if status, _, stderr := s.run(args...); status == 0 || !strings.Contains(stderr, want) {
		s.Errorf("nfscp %q: status %d and %q, want a failure with %q", args, status, stderr, want)
	}
}

func (s *stage) wantRemote(want files) {
	s.Helper()
	if got := s.server.Files(); !maps.Equal(got, want) {
		s.Errorf("the server has %.40q, want %.40q", got, want)
	}
}

func (s *stage) wantLocal(want files) {
	s.Helper()
	got := files{}
	s.check(filepath.WalkDir(".", func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil || path == ".":
		case entry.IsDir():
			got[path+"/"] = ""
		case entry.Type() == fs.ModeSymlink:
			got[path], err = os.Readlink(path)
		default:
			var content []byte
			content, err = os.ReadFile(path)
			got[path] = string(content)
		}
		return err
	}))
	if !maps.Equal(got, want) {
		s.Errorf("the directory has %.40q, want %.40q", got, want)
	}
}

func (s *stage) localMode(path string) fs.FileMode {
	s.Helper()
	info, err := os.Lstat(path)
	s.check(err)
	return info.Mode()
}
