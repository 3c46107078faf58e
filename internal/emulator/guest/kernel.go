package guest

import (
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// kernel is an image, and the root of a tree that holds lib/modules/RELEASE.
type kernel struct{ image, root, release string }

const imagePrefix = "vmlinuz-"

var series = regexp.MustCompile(`^\d+\.\d+$`)

// findKernel takes a series of Debian's, such as 6.12, or the path of an image.
func findKernel(ctx context.Context, choice string, progress io.Writer) (kernel, error) {
	if !series.MatchString(choice) {
		return kernelAt(choice)
	}
	tree, err := cached(ctx, "linux-"+choice, func(dir string) error { return fetchKernel(ctx, choice, dir, progress) })
	if err != nil {
		return kernel{}, err
	}
	return kernelIn(tree)
}

func kernelIn(tree string) (kernel, error) {
	images, _ := filepath.Glob(filepath.Join(tree, "boot", imagePrefix+"*"))
	if len(images) == 0 {
		return kernel{}, fmt.Errorf("%s holds no kernel; delete that folder", tree)
	}
	return kernelAt(images[0])
}

// kernelAt takes ROOT/boot/vmlinuz-RELEASE, as `make install` leaves it.
func kernelAt(path string) (kernel, error) {
	image, err := filepath.EvalSymlinks(path)
	if err == nil {
		image, err = filepath.Abs(image)
	}
	k := kernel{image, filepath.Dir(filepath.Dir(image)), strings.TrimPrefix(filepath.Base(image), imagePrefix)}
	if err == nil {
		_, err = os.Stat(filepath.Join(k.modules(), k.release))
	}
	if err != nil {
		return kernel{}, fmt.Errorf("kernel %q: %w; give 6.12, 6.1, or ROOT/boot/vmlinuz-RELEASE with its modules in ROOT/lib/modules/RELEASE", path, err)
	}
	return k, nil
}

func (k kernel) modules() string { return filepath.Join(k.root, "lib", "modules") }

// fetchKernel unpacks Debian's package into dir. It needs no root, and leaves
// the host's own kernel and boot loader alone.
func fetchKernel(ctx context.Context, series, dir string, progress io.Writer) error {
	depends, _ := output(ctx, "", "apt-cache", "depends", "linux-image-"+series+"-amd64", "linux-image-amd64")
	name := regexp.MustCompile(`linux-image-(` + regexp.QuoteMeta(series) + `\.\S+)`).FindStringSubmatch(depends)
	if name == nil {
		return fmt.Errorf("%w: apt offers no Linux %s; on Debian run: sudo apt-get update, and elsewhere set %s=/boot/vmlinuz-$(uname -r)",
			ErrUnavailable, series, KernelSetting)
	}
	_, _ = fmt.Fprintf(progress, "fetching %s for the guest, once\n", name[0])
	if _, err := output(ctx, dir, "apt-get", "download", name[0]); err != nil {
		return fmt.Errorf("%w: %w; run: sudo apt-get update", ErrUnavailable, err)
	}
	archives, _ := filepath.Glob(filepath.Join(dir, "*.deb"))
	for _, archive := range archives {
		if _, err := output(ctx, dir, "dpkg-deb", "-x", archive, "."); err != nil {
			return err
		}
		if err := os.Remove(archive); err != nil {
			return err
		}
	}
	if err := os.Symlink("usr/lib", filepath.Join(dir, "lib")); err != nil && !os.IsExist(err) {
		return err
	}
	_, err := output(ctx, "", "depmod", "-b", dir, name[1])
	return err
}

// neededModules are in the order of loading. rxe needs crc32_generic without
// saying so, and with ib_uverbs before rdma_cm, connections hear of a device's
// removal.
var neededModules = []string{
	"virtio_pci", "virtio_console", "9pnet_virtio", "9p", "overlay", "dummy", "ib_uverbs", "rdma_rxe", "rdma_ucm",
}

// usefulModules are loaded if the kernel has them, since loading one under
// emulation takes longer than waking the whole guest.
var usefulModules = []string{"crc32_generic", "veth", "sch_netem", "nfsd", "rpcrdma", "nfsv3", "nfsv4"}

// moduleFiles returns the modules to load at boot, each after those it needs.
func (k kernel) moduleFiles(ctx context.Context, device Device) ([]string, error) {
	needed := slices.Clone(neededModules)
	if device == MLX5 {
		needed = append(needed, "mlx5_ib")
	}
	var files []string
	seen := map[string]bool{}
	for i, module := range slices.Concat(needed, usefulModules) {
		plan, err := output(ctx, "", "modprobe", "-C", os.DevNull, "-d", k.root, "-S", k.release, "--show-depends", module)
		if err != nil && i < len(needed) {
			return nil, fmt.Errorf("the guest's kernel needs %s: %w", module, err)
		}
		for line := range strings.Lines(plan) {
			if file, ok := strings.CutPrefix(strings.TrimSpace(line), "insmod "); ok && !seen[file] {
				seen[file] = true
				files = append(files, file)
			}
		}
	}
	return files, nil
}
