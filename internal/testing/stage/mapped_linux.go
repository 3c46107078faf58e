package stage

import (
	"errors"
	"os"
	"testing"

	"golang.org/x/sys/unix"
)

// MapFile maps a new file in dir that holds text, shared, until the test ends.
func MapFile(t testing.TB, dir string, text []byte, protection int) (mapped []byte, file *os.File) {
	t.Helper()
	file, err := os.CreateTemp(dir, "mapped")
	must(t, err)
	t.Cleanup(func() { must(t, errors.Join(file.Close(), os.Remove(file.Name()))) })
	_, err = file.Write(text)
	must(t, err)
	mapped, err = unix.Mmap(int(file.Fd()), 0, len(text), protection, unix.MAP_SHARED)
	must(t, err)
	t.Cleanup(func() { must(t, unix.Munmap(mapped)) })
	return mapped, file
}
