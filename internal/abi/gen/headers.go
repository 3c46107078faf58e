package main

import (
	"debug/dwarf"
	"debug/elf"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
)

var headers = []string{
	"ib_user_verbs.h", "ib_user_ioctl_cmds.h", "ib_user_ioctl_verbs.h", "rdma_user_ioctl_cmds.h",
	"rdma_user_cm.h", "rdma_netlink.h", "rdma_user_rxe.h",
	"mlx5-abi.h", "mlx5_user_ioctl_cmds.h", "mlx5_user_ioctl_verbs.h",
}

var (
	wanted = regexp.MustCompile(`(?i)^(ib_|rdma_|uverbs_|rxe_|mlx5_|ls_|mminfo$)`)
	// Flow steering, raw Ethernet and DEVX are outside what Verbena drives.
	unwanted      = regexp.MustCompile(`(?i)flow_(spec|action|attr|.*filter|matcher|counters)|_flow$|create_flow|devx|_wqt?(_|$)|rwq|steering|rss`)
	integerMacro  = regexp.MustCompile(`(?m)^#define (\w+) [^"\n]*[0-9A-Z][^"\n]*$`)
	macroAsMember = "macro_"
)

func isWanted(name string) bool { return wanted.MatchString(name) && !unwanted.MatchString(name) }

type constant struct {
	name  string
	value int64
}

// declarations is what the C compiler made of the headers.
type declarations struct {
	structs []*dwarf.StructType
	enums   [][]constant
	macros  []constant
}

// compile reads the headers under uapi/rdma, or the system's if uapi is empty.
func compile(uapi string) (*declarations, error) {
	dir, err := os.MkdirTemp("", "abi")
	if err != nil {
		return nil, err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	if uapi != "" {
		// Only rdma/ is taken from a source tree: the rest needs headers_install.
		source, err := filepath.Abs(filepath.Join(uapi, "rdma"))
		if err != nil {
			return nil, err
		}
		if _, err := os.Stat(source); err != nil {
			return nil, err
		}
		if err := os.Symlink(source, filepath.Join(dir, "rdma")); err != nil {
			return nil, err
		}
	}
	var program strings.Builder
	program.WriteString("#include <linux/netlink.h>\n")
	for _, header := range headers {
		fmt.Fprintf(&program, "#include <rdma/%s>\n", header)
	}
	defines, err := cc(dir, program.String(), "-E", "-dM")
	if err != nil {
		return nil, err
	}
	for _, match := range integerMacro.FindAllStringSubmatch(defines, -1) {
		if name := match[1]; isWanted(name) {
			fmt.Fprintf(&program, "enum { %s%s = %s };\n", macroAsMember, name, name)
		}
	}
	object := filepath.Join(dir, "abi.o")
	if _, err := cc(dir, program.String(), "-g", "-fno-eliminate-unused-debug-types", "-c", "-o", object); err != nil {
		return nil, err
	}
	return readDWARF(object)
}

func cc(includeDir, program string, flags ...string) (string, error) {
	command := exec.Command("cc", append(flags, "-I", includeDir, "-x", "c", "-")...)
	command.Stdin = strings.NewReader(program)
	command.Stderr = os.Stderr
	output, err := command.Output()
	if err != nil {
		return "", fmt.Errorf("cc: %w", err)
	}
	return string(output), nil
}

func readDWARF(object string) (*declarations, error) {
	file, err := elf.Open(object)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	data, err := file.DWARF()
	if err != nil {
		return nil, err
	}
	found := new(declarations)
	for reader := data.Reader(); ; {
		entry, err := reader.Next()
		if entry == nil {
			return found, err
		}
		if entry.Tag != dwarf.TagStructType && entry.Tag != dwarf.TagEnumerationType {
			continue
		}
		declared, err := data.Type(entry.Offset)
		if err != nil {
			return nil, err
		}
		found.add(declared)
	}
}

func (d *declarations) add(declared dwarf.Type) {
	switch t := declared.(type) {
	case *dwarf.StructType:
		if isWanted(t.StructName) && !t.Incomplete {
			d.structs = append(d.structs, t)
		}
	case *dwarf.EnumType:
		var members []constant
		for _, member := range t.Val {
			if name, isMacro := strings.CutPrefix(member.Name, macroAsMember); isMacro {
				d.macros = append(d.macros, constant{name, member.Val})
			} else if isWanted(name) {
				members = append(members, constant{name, member.Val})
			}
		}
		if members != nil {
			d.enums = append(d.enums, members)
		}
	}
}
