package linuxclient

import (
	"bytes"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/rdmatest"
)

// exampleDir is taken before any test changes folder.
var exampleDir, _ = filepath.Abs("../../examples/nfsserver")

func noise(n int) []byte {
	data := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(n), byte(n >> 8), byte(n >> 16)}).Read(data)
	return data
}

func wantFile(t *testing.T, path string, want []byte) {
	t.Helper()
	got, err := os.ReadFile(path)
	must.OK(t, err)
	if !bytes.Equal(got, want) {
		t.Fatalf("%s holds %d bytes that are not the %d written", path, len(got), len(want))
	}
}

func TestFio(t *testing.T) {
	rdmatest.RunReal(t, func(t *testing.T, _ *rdmatest.Device) {
		m := mountExample(t, rdmatest.Guest(t).Addr.String())
		jobs := [][]string{
			// A block too small for a checksum's header is checked against a pattern.
			{"--name=1B", "--bs=1", "--size=128", "--verify=pattern", "--verify_pattern=0xa5"},
			{"--name=7B", "--bs=7", "--size=896", "--verify=pattern", "--verify_pattern=%o"},
			{"--name=inline-limit", "--bsrange=3500-4200", "--bs_unaligned", "--size=512k", "--rw=write"},
			{"--name=4KiB", "--bs=4k", "--size=1m", "--iodepth=128"},
			{"--name=odd", "--bs=65537", "--size=4m"},
			{"--name=mixed", "--bsrange=64-1m", "--bs_unaligned", "--size=8m", "--rw=write"},
			{"--name=1MiB", "--bs=1m", "--size=16m"},
		}
		args := []string{
			"--output-format=json", "--directory=" + m.mounted, "--thread", "--direct=1", "--ioengine=libaio", "--iodepth=32",
			"--rw=randwrite", "--verify=crc32c", "--verify_fatal=1", "--verify_state_save=0", "--fallocate=truncate",
			"--create_on_open=1", "--disk_util=0", "--randseed=1",
		}
		type direction struct {
			Bytes int64 `json:"io_bytes"`
		}
		var report struct {
			Jobs []struct {
				Name        string `json:"jobname"`
				Error       int
				Read, Write direction
			}
		}
		output := run(t, "fio", append(args, slices.Concat(jobs...)...)...)
		if err := json.Unmarshal(output[max(bytes.IndexByte(output, '{'), 0):], &report); err != nil || len(report.Jobs) != len(jobs) {
			t.Fatalf("fio did not report on %d jobs: %v\n%s", len(jobs), err, output)
		}
		for _, job := range report.Jobs {
			if job.Error != 0 || job.Write.Bytes == 0 || job.Read.Bytes != job.Write.Bytes {
				t.Errorf("fio did not verify all that it wrote: %+v", job)
			}
		}
		m.stats(t).wantUsed(t, "read_chunks", "write_chunks")
	})
}

// Each way is checked against the server's own files, through the page cache.
func TestSizes(t *testing.T) {
	rdmatest.RunReal(t, func(t *testing.T, d *rdmatest.Device) {
		rdmatest.Guest(t)
		for name, address := range map[string]string{"IPv4": d.Addr.String(), "IPv6": d.Addr6.String()} {
			t.Run(name, func(t *testing.T) {
				m := mountExample(t, address)
				for _, size := range []int{0, 1, 2, 3, 5, 1023, 3779, 3885, 4095, 4097, 128<<10 + 1, 1<<20 - 1, 1 << 20, 2<<20 + 3} {
					data, up, down := noise(size), fmt.Sprint("up", size), fmt.Sprint("down", size)
					must.OK(t, os.WriteFile(filepath.Join(m.mounted, up), data, 0o644))
					wantFile(t, filepath.Join(m.served, up), data)
					must.OK(t, os.WriteFile(filepath.Join(m.served, down), data, 0o644))
					wantFile(t, filepath.Join(m.mounted, down), data)
				}
			})
		}
	})
}

// A call that exposes one key is answered by Send With Invalidate.
func TestRepliesEndTheClientsKeys(t *testing.T) {
	rdmatest.RunReal(t, func(t *testing.T, _ *rdmatest.Device) {
		m, data := mountExample(t, rdmatest.Guest(t).Addr.String()), noise(64<<10)
		must.OK(t, os.WriteFile(filepath.Join(m.mounted, "up"), data, 0o644))
		must.OK(t, os.Rename(filepath.Join(m.served, "up"), filepath.Join(m.served, "down")))
		wantFile(t, filepath.Join(m.mounted, "down"), data)
		counts := m.stats(t)
		counts.wantUsed(t, "read_chunks", "write_chunks")
		if n := counts["local_invalidations"]; n != 0 {
			t.Errorf("the client had to invalidate %d keys itself", n)
		}
	})
}

// The client begins with READDIRPLUS, and goes on with READDIR.
func TestListing(t *testing.T) {
	rdmatest.RunReal(t, func(t *testing.T, _ *rdmatest.Device) {
		m := mountExample(t, rdmatest.Guest(t).Addr.String())
		must.OK(t, os.Mkdir(filepath.Join(m.served, "many"), 0o755))
		var want []string
		for i := range 5000 {
			want = append(want, fmt.Sprintf("%04d é%s", i, strings.Repeat("x", i%249)))
			must.OK(t, syscall.Mknod(filepath.Join(m.served, "many", want[i]), syscall.S_IFREG|0o644, 0))
		}
		dir, err := os.Open(filepath.Join(m.mounted, "many"))
		must.OK(t, err)
		defer dir.Close()
		got, err := dir.Readdirnames(-1)
		must.OK(t, err)
		if slices.Sort(got); !slices.Equal(got, want) {
			t.Errorf("the listing has %d names that are not the %d made", len(got), len(want))
		}
		m.stats(t).wantUsed(t, "READDIRPLUS", "reply_chunks")
	})
}

func TestSymbolicLinks(t *testing.T) {
	rdmatest.RunReal(t, func(t *testing.T, _ *rdmatest.Device) {
		m := mountExample(t, rdmatest.Guest(t).Addr.String())
		wantLink := func(path, want string) {
			t.Helper()
			if got, err := os.Readlink(path); got != want {
				t.Fatalf("%s leads to %d bytes that are not the %d given: %v", path, len(got), len(want), err)
			}
		}
		for _, size := range []int{1, 2, 255, 1021, 3600, 3701, 3802, 3903, 4000, 4093, 4094, 4095} {
			target, up, down := fmt.Sprintf("%x", noise(size))[:size], fmt.Sprint("up", size), fmt.Sprint("down", size)
			must.OK(t, os.Symlink(target, filepath.Join(m.mounted, up)))
			wantLink(filepath.Join(m.served, up), target)
			// The client remembers the links that it made, so it reads another.
			must.OK(t, os.Symlink(target, filepath.Join(m.served, down)))
			wantLink(filepath.Join(m.mounted, down), target)
		}
		m.stats(t).wantUsed(t, "SYMLINK", "READLINK", "read_chunks", "reply_chunks")
	})
}

func TestOpenFileSurvivesRename(t *testing.T) {
	rdmatest.RunReal(t, func(t *testing.T, _ *rdmatest.Device) {
		m := mountExample(t, rdmatest.Guest(t).Addr.String())
		must.OK(t, os.Mkdir(filepath.Join(m.mounted, "old"), 0o755))
		file, err := os.OpenFile(filepath.Join(m.mounted, "old/a"), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o640)
		must.OK(t, err)
		defer file.Close()
		must.OK(t, os.Rename(filepath.Join(m.mounted, "old/a"), filepath.Join(m.mounted, "old/b")))
		must.OK(t, os.Rename(filepath.Join(m.mounted, "old"), filepath.Join(m.mounted, "new")))
		_, err = file.Write(noise(10000))
		must.OK(t, err)
		must.OK(t, file.Close())
		wantFile(t, filepath.Join(m.served, "new/b"), noise(10000))
		must.OK(t, os.RemoveAll(filepath.Join(m.mounted, "new")))
		if left, err := os.ReadDir(m.served); len(left) > 0 || err != nil {
			t.Errorf("the server still has %v: %v", left, err)
		}
	})
}
