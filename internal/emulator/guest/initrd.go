package guest

import (
	"bytes"
	"context"
	"embed"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"

	"github.com/verbena-rdma/verbena/internal/emulator/guest/protocol"
)

// initSource is compiled on its own, so that a snapshot outlives every change
// to the code under test.
//
//go:embed init/main.go init/system.go protocol/protocol.go
var initSource embed.FS

const initModule = "module github.com/verbena-rdma/verbena/internal/emulator/guest\ngo 1.26\n"

func sourceOfInit() []byte {
	var all []byte
	names, _ := fs.Glob(initSource, "*/*.go")
	for _, name := range names {
		text, _ := initSource.ReadFile(name)
		all = append(all, text...)
	}
	return all
}

func buildInit(ctx context.Context) ([]byte, error) {
	dir, err := os.MkdirTemp("", "verbena-init")
	if err != nil {
		return nil, err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	if err := os.CopyFS(dir, initSource); err != nil {
		return nil, err
	}
	if err := os.WriteFile(filepath.Join(dir, "go.mod"), []byte(initModule), 0o644); err != nil {
		return nil, err
	}
	env := []string{"CGO_ENABLED=0", "GOOS=linux", "GOARCH=amd64", "GOAMD64=v1", "GOFLAGS=-buildvcs=false", "GOWORK=off"}
	if _, err := outputWith(ctx, dir, env, "go", "build", "-ldflags=-s", "-o", "binary", "./init"); err != nil {
		return nil, err
	}
	return os.ReadFile(filepath.Join(dir, "binary"))
}

// writeInitrd writes the initial file system: init, and the modules it loads.
func writeInitrd(ctx context.Context, k kernel, device Device, file string) error {
	modules, err := k.moduleFiles(ctx, device)
	if err != nil {
		return err
	}
	program, err := buildInit(ctx)
	if err != nil {
		return err
	}
	var archive cpio
	archive.add("init", cpioFile, program)
	archive.add(protocol.ModulesDir, cpioFolder, nil)
	for i, module := range modules {
		data, err := os.ReadFile(module)
		if err != nil {
			return err
		}
		archive.add(path.Join(protocol.ModulesDir, fmt.Sprintf("%03d-%s", i, filepath.Base(module))), cpioFile, data)
	}
	archive.add("TRAILER!!!", 0, nil)
	return os.WriteFile(file, archive.Bytes(), 0o644)
}

// cpio is an archive in the "newc" format, the one that Linux unpacks.
type cpio struct{ bytes.Buffer }

const cpioFile, cpioFolder = 0o100755, 0o040755

func (c *cpio) add(name string, mode int, data []byte) {
	c.WriteString("070701")
	// inode, mode, uid, gid, links, time, size, four device numbers, name size, checksum
	for _, field := range []int{0, mode, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name) + 1, 0} {
		fmt.Fprintf(c, "%08x", field)
	}
	for _, part := range [][]byte{append([]byte(name), 0), data} {
		c.Write(part)
		c.Write(make([]byte, -c.Len()&3))
	}
}
