package guest

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// packages names the Debian package of each program that a host may lack.
var packages = map[string]string{
	qemu: "qemu-system-x86", "modprobe": "kmod", "depmod": "kmod", "rpcbind": "rpcbind", "tc": "iproute2", "gcc": "gcc",
	"exportfs": "nfs-kernel-server", "rpc.mountd": "nfs-kernel-server", "rpc.nfsd": "nfs-kernel-server",
}

// adminPath is where Debian keeps programs that a user's PATH leaves out.
var adminPath = []string{"/usr/sbin", "/sbin"}

func lookPath(program string) (string, error) {
	path, err := exec.LookPath(program)
	for _, dir := range adminPath {
		if err != nil {
			path, err = exec.LookPath(filepath.Join(dir, program))
		}
	}
	switch name, known := packages[program]; {
	case err == nil:
		return path, nil
	case known:
		return "", fmt.Errorf("%w: %s is missing; run: sudo apt-get install %s", ErrUnavailable, program, name)
	}
	return "", fmt.Errorf("%w: %s is missing from PATH", ErrUnavailable, program)
}

func need(programs ...string) error {
	for _, program := range programs {
		if _, err := lookPath(program); err != nil {
			return err
		}
	}
	return nil
}

// Tool runs a program to its end. The error holds what the program said.
func Tool(ctx context.Context, program string, args ...string) error {
	_, err := output(ctx, "", program, args...)
	return err
}

func output(ctx context.Context, dir, program string, args ...string) (string, error) {
	return outputWith(ctx, dir, nil, program, args...)
}

func outputWith(ctx context.Context, dir string, env []string, program string, args ...string) (string, error) {
	path, err := lookPath(program)
	if err != nil {
		return "", err
	}
	var stdout, stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, path, args...)
	cmd.Dir, cmd.Stdout, cmd.Stderr = dir, &stdout, &stderr
	cmd.Env = append(cmd.Environ(), env...)
	if err := cmd.Run(); err != nil {
		return stdout.String(), fmt.Errorf("%s %s: %w: %s", program, strings.Join(args, " "), err, bytes.TrimSpace(stderr.Bytes()))
	}
	return stdout.String(), nil
}

// cached returns a folder of the user's cache, which fill makes if it is not
// there. It appears whole or not at all, and processes that race make it once.
func cached(ctx context.Context, name string, fill func(dir string) error) (string, error) {
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", fmt.Errorf("%w: %w", ErrUnavailable, err)
	}
	dir := filepath.Join(cache, "verbena", name)
	if _, err := os.Stat(dir); err == nil {
		return dir, nil
	}
	if err := os.MkdirAll(filepath.Dir(dir), 0o755); err != nil {
		return "", fmt.Errorf("%w: %w; set XDG_CACHE_HOME to a writable folder", ErrUnavailable, err)
	}
	lock, err := lockFile(ctx, dir+".lock")
	if err != nil {
		return "", err
	}
	defer func() { _ = lock.Close() }()
	if _, err := os.Stat(dir); err == nil {
		return dir, nil
	}
	partial := dir + ".partial"
	_ = os.RemoveAll(partial)
	defer func() { _ = os.RemoveAll(partial) }()
	if err := os.Mkdir(partial, 0o755); err != nil {
		return "", err
	}
	if err := fill(partial); err != nil {
		return "", err
	}
	return dir, os.Rename(partial, dir)
}
